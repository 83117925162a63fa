defaults:
  - command
  - dashboard_defaults
  - _self_

hydra:
  help:
    header: Save a W&B workspace with panels for training, interventions and sweeps.
