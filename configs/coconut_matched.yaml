defaults:
  - command
  - coconut_matched_defaults
  - _self_

hydra:
  help:
    header: Train a 133k-parameter Coconut on register programs, then make its carried state and its input disagree.
