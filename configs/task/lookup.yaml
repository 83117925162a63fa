# @package _global_
task:
  name: lookup
  options:
    keys: 4
training:
  supervise: prefixes
  batch_size: 64
  max_steps: 3000
  anneal: 500
  validate_every: 50
