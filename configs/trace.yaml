defaults:
  - command
  - trace_defaults
  - _self_

hydra:
  help:
    header: |-
      Decode the register after each token of a program, before and after writing a value.
