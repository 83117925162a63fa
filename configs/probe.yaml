defaults:
  - command
  - probe_defaults
  - _self_

hydra:
  help:
    header: |-
      Read the register with probes and lenses, and find the subspace that carries it.
