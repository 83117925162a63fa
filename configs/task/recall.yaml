# @package _global_
task:
  name: recall
  options:
    keys: 4
curriculum:
  promote_at: 0.9
training:
  supervise: prefixes
  batch_size: 64
  learning_rate: 3e-3
  max_steps: 2500
  anneal: 600
  validate_every: 50
lengths: [16, 64, 256]
