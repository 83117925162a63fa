defaults:
  - command
  - swap_text_defaults
  - _self_

hydra:
  help:
    header: |-
      In the middle of a passage, give a language model a channel from another, and measure the rise in its loss.

      data= is the training's own files, of which only the test split is used, or other text.
