# @package _global_
# Softmax over a memory without positions cannot tell which binding of a key is the latest.
model:
  memory_attention: latest
  encoder_window: 1
  encoder_depth: 1
  decoder_depth: 1
  dropout: 0.1
