# @package _global_
task:
  name: brackets
# Short programs close their brackets at once, and teach a model to look only nearby.
curriculum:
  shortest: 25
  start: 40
  longest: 40
training:
  supervise: prefixes
  optimizer: muon
  batch_size: 32
  learning_rate: 5e-3
  weight_decay: 0.1
  max_steps: 3000
  anneal: 2000
  validate_every: 100
lengths: [40, 64, 128]
