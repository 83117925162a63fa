# @package _global_
task:
  name: parity
curriculum:
  longest: 40
training:
  supervise: prefixes
  batch_size: 32
lengths: [40, 128, 256, 1024]
