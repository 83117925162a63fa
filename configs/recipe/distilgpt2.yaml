# @package _global_
# The same curriculum from a pretrained model, on stories of two steps. The stage that hides the sum is the hard one.
base: distilbert/distilgpt2
varied_steps: [2]
latents_per_step: 3
batch_size: 16
learning_rate: 2e-4
stage_steps: [900, 1250, 400]
validate_every: 250
gate: 0.9
