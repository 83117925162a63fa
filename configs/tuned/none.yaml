# @package _global_
# `tuned=none` leaves the model as `model=` gives it, whatever the task.
model: {}
