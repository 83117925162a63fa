# @package _global_
task:
  name: s5_swaps
