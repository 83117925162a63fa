# @package _global_
# The one recipe of every model in `study=text`.
defaults:
  - text
  - _self_

context: 96
validation_first: true
held_out:
  validation: 0.02
training:
  batch_size: 16
  max_steps: 1400
  anneal: 1000
  validate_every: 700
