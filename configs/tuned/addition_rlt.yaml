# @package _global_
# The memory has no positions, so each digit is told its place since the last + or =.
model:
  separators: [10, 11]
  encoder_window: 1
  encoder_depth: 1
  decoder_depth: 1
