defaults:
  - command
  - huginn_train_defaults
  - _self_

hydra:
  help:
    header: Train a small looped model on register programs, with a random depth. family is huginn, ouro or parcae.
