# @package _global_
model:
  encoder_window: 4
  memory_window: 4
