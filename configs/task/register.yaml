# @package _global_
task:
  name: register
