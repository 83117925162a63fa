defaults:
  - command
  - train_defaults
  - model: rlt
  - task: register
  - curriculum: short_to_long
  - optional tuned: ${task}_${model}
  - _self_

hydra:
  help:
    header: |-
      Train an RLT or a control from scratch, and test it by length.

      Presets: task=register|lookup|recall|parity|s5_swaps|s5|mod5|brackets|addition
               model=rlt|rlt2|rlt0|gru|transformer curriculum=short_to_long|direct

      On your own files: task=examples data=FILE.csv, or task=text data=FILE.txt
      Your own model:    plugin=FILE.py model.kind=NAME +model.options.NAME=VALUE
