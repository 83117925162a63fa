defaults:
  - command
  - huginn_train_defaults
  - _self_

hydra:
  help:
    header: Train a small Huginn on register programs, with a random depth and truncated gradients.
