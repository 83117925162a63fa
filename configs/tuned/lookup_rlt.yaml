# @package _global_
model:
  encoder_window: 4  # the memory stays whole, since the table is read from it
