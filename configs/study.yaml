defaults:
  - command
  - study_defaults
  - study: register
  - _self_

hydra:
  help:
    header: |-
      Train and test many models, and give one report.

      Presets: study=register|lookup|generalization|controls|matched|text, or study=FILE.yaml for your own
