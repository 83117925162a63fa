defaults:
  - command
  - patch_defaults
  - _self_

hydra:
  help:
    header: |-
      Patch the residual by layer and position, and attention by head, and name the heads that move the answer.
