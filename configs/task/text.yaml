# @package _global_
task:
  name: text
tokenizer: characters
training:
  batch_size: 32
  learning_rate: 3e-3
  weight_decay: 0.1
  warmup: 50
  max_steps: 1500
  anneal: 500
  validate_every: 250
