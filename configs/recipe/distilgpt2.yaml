# @package _global_
# The same curriculum from a pretrained model. Two thirds of the stories have two steps, as the study's pairs do.
base: distilbert/distilgpt2
varied_steps: [2, 2, 3]
batch_size: 16
learning_rate: 2e-4
stage_steps: [800, 400, 400, 300]
validate_every: 100
gate: 0.9
