# @package _global_
# The recipe that `study=controls` chooses for this model.
model:
  encoder_window: 4
  memory_window: 4
curriculum:
  promote_at: 0.8
training:
  optimizer: muon
  learning_rate: 4e-3
  max_steps: 2000
  anneal: 300
lengths: [40, 64, 128, 256, 1024]
