# @package _global_
task:
  name: examples
tokenizer: words
training:
  batch_size: 32
  max_steps: 4000
  anneal: 200
  short_first: 1500
  validate_every: 100
