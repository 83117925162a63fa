# @package _global_
task:
  name: brackets
curriculum:
  start: 5
  longest: 40
  promote_at: 0.8
training:
  supervise: prefixes
  batch_size: 64
  learning_rate: 3e-3
  weight_decay: 0.1
  max_steps: 3000
  anneal: 500
  validate_every: 50
lengths: [40, 64, 128, 256]
