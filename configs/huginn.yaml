defaults:
  - command
  - huginn_defaults
  - _self_

hydra:
  help:
    header: Does a model carry its answer, or reread it? model is small, huginn, qwen, a folder or a hub id.
