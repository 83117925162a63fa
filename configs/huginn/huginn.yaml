# In a folder of its own: beside configs/model/, Hydra would read `model=` as a choice from that group.
defaults:
  - command
  - huginn_defaults
  - _self_

hydra:
  help:
    header: >-
      Does a model carry its answer, or reread it? model is small, ouro_small, huginn, ouro, recurrent_llama, parcae,
      hrm_text, qwen, a folder or a hub id.
