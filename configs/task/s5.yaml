# @package _global_
task:
  name: s5
curriculum:
  shortest: 2
  longest: 32
  promote_at: 0.7
training:
  supervise: prefixes
  batch_size: 256
  learning_rate: 3e-3
  weight_decay: 0.1
  max_steps: 6000
  gate: 0.9
  anneal: 600
  validate_every: 50
