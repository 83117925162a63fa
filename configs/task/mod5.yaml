# @package _global_
task:
  name: mod5
