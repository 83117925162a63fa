# @package _global_
task:
  name: addition
curriculum:
  shortest: 3
  start: 5
  longest: 8
  promote_at: 0.3
training:
  supervise: prefixes
  optimizer: muon
  batch_size: 48
  learning_rate: 5e-3
  max_steps: 1500
  gate: 0.98
  anneal: 500
  validate_every: 50
lengths: [8, 9, 16, 32]
