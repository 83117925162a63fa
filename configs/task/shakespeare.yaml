# @package _global_
# The recipe of the shipped checkpoint `shakespeare`. It needs the text, as data=FILE.
defaults:
  - text
  - _self_

context: 256
validation_first: true
calibrate: true
held_out:
  validation: 0.02
model:
  width: 128
  dropout: 0.05
training:
  optimizer: muon
  learning_rate: 5e-3
  batch_size: 16
  weight_decay: 0.3
  max_steps: 3600
  anneal: 3000
  validate_every: 400
