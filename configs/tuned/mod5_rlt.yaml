# @package _global_
# With no attention to earlier tokens, the model must carry both the total and the open product.
model:
  window: 1
  encoder_window: 1
  memory_window: 1
