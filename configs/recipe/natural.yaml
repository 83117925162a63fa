# @package _global_
# The shipped `natural`: a small Coconut by the original curriculum, which nothing obliges to use its slots.
varied_steps: [2, 3, 4]
blind_share: 0
model:
  positions: 96
optimizer: muon
learning_rate: 3e-3
stage_steps: [1200, 350, 400, 950]
