# @package _global_
task:
  name: parity
