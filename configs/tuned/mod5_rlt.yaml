# @package _global_
# With attention to earlier tokens, the model rereads short products and never learns to carry long ones.
model:
  window: 1
  encoder_window: 1
  memory_window: 1
