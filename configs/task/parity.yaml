# @package _global_
task:
  name: parity
curriculum:
  longest: 40
training:
  supervise: prefixes
  batch_size: 32
  anneal: 100
  validate_every: 50
lengths: [40, 128, 256, 1024]
