defaults:
  - command
  - compare_defaults
  - _self_

hydra:
  help:
    header: Put finished runs of one experiment in one table and figure, labelled by their settings and averaged over seeds.
