# @package _global_
# The same curriculum from a pretrained model. Two thirds of the stories have two steps, as the study's pairs do.
base: distilbert/distilgpt2
varied_steps: [2, 2, 3]
batch_size: 16
learning_rate: 2e-4
stage_steps: [700, 350, 400, 250]
validate_every: 175
gate: 0.9
