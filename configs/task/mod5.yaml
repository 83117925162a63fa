# @package _global_
task:
  name: mod5
curriculum:
  start: 3
  longest: 39
  promote_at: 0.8
training:
  supervise: prefixes
  learning_rate: 3e-3
  weight_decay: 0.1
  max_steps: 6500
  anneal: 500
  validate_every: 100
lengths: [15, 39, 63, 127, 255]
