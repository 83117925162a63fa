# Every command includes this as `command`. A run makes its own folder, so Hydra writes only what a sweep needs.
defaults:
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: outputs/sweeps/${now:%Y-%m-%d_%H-%M-%S}
    subdir: .
  job:
    config:
      override_dirname:
        exclude_keys: [out, logger, device]
  help:
    template: |
      ${hydra.help.header}

      Set an option with key=value, and sweep it with -m key=a,b. The options and their defaults:

      $CONFIG
