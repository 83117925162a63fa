# @package _global_
model:
  width: 96
  encoder_window: 1
  memory_window: 1
