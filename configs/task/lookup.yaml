# @package _global_
task:
  name: lookup
