# @package _global_
task:
  name: s5_swaps
  options:
    identity: true
curriculum:
  longest: 32
  promote_at: 0.8
training:
  supervise: prefixes
  batch_size: 64
  learning_rate: 3e-3
  max_steps: 4000
  anneal: 500
  validate_every: 100
lengths: [32, 64, 128, 256, 512]
