# @package _global_
# Trained like this, cross-attention finds a key's binding even among hundreds of other entries.
model:
  encoder_window: 4
  dropout: 0.1
curriculum:
  promote_at: 0.9
training:
  learning_rate: 3e-3
  anneal: 1000
lengths: [16, 64, 128, 256]
