defaults:
  - command
  - coconut_defaults
  - _self_

hydra:
  help:
    header: Run experiments on a Coconut. experiment is all, accuracy, conflict, trace, lens, edit or slots; checkpoint is small, gsm, a path or a hub id.
