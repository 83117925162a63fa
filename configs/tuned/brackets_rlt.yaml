# @package _global_
# A closing bracket needs the newest operator that is still open, and the value that the decoder had there.
model:
  window_attention: latest
  window: 256
  heads: 2
  encoder_window: 1
  memory_window: 1
