defaults:
  - command
  - evaluate_defaults
  - _self_

hydra:
  help:
    header: |-
      Measure a checkpoint's accuracy by length.
