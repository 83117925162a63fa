defaults:
  - command
  - coconut_defaults
  - _self_

hydra:
  help:
    header: >-
      Run experiments on a Coconut or a CODI; checkpoint is small, gsm, a path or a hub id, and base has the config and
      tokenizer that a raw file lacks. experiment=all is the study's accuracy, conflict, trace, lens, edit and slots, and
      reproduce sets its figures beside the published ones. The engine adds swap, state, injection, depth, patch, probe,
      subspace and look. prompts is a file of pairs, and data a file of problems.
