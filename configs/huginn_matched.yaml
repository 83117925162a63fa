defaults:
  - command
  - huginn_matched_defaults
  - _self_

hydra:
  help:
    header: Train a Huginn of the RLT's size on register programs, then set its state against its input.
