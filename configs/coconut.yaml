defaults:
  - command
  - coconut_defaults
  - _self_

hydra:
  help:
    header: >-
      Run experiments on a Coconut; checkpoint is small, gsm, a path or a hub id. experiment=all is the study's accuracy,
      conflict, trace, lens, edit and slots. The engine adds swap, state, injection, depth, patch, probe, subspace and
      look. prompts is a file of pairs, and data a file of problems.
