# In a folder of its own: beside configs/model/, Hydra would read `model=` as a choice from that group.
defaults:
  - command
  - examine_defaults
  - _self_

hydra:
  help:
    header: |-
      Run experiments on any looped model. model is one that plugin=FILE.py defines, or a checkpoint of rlt.train.

      experiment is all, swap, injection, state, depth, patch, probe, lens, edit, subspace or look.
