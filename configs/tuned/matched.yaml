# @package _global_
# The budget of `study=matched`. The rate falls over the whole training, which never ends early.
curriculum:
  longest: 8
training:
  optimizer: muon
  learning_rate: 4e-3
  batch_size: 64
  max_steps: 1500
  anneal: 1500
  validate_every: 50
lengths: [8]
