defaults:
  - command
  - intervene_defaults
  - _self_

hydra:
  help:
    header: |-
      Give a recipient one of a donor's channels, and see whose answer comes out.
