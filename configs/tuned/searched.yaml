# @package _global_
# The budget of `study=controls`, which is the same for every model and every recipe.
curriculum:
  promote_at: 0.8
training:
  max_steps: 2000
  anneal: 300
  validate_every: 50
programs: 256
lengths: [4, 6, 8, 12, 16, 24, 32, 40, 64, 256]
