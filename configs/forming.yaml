defaults:
  - command
  - forming_defaults
  - _self_

hydra:
  help:
    header: |-
      Watch the mechanism form: each channel's donor rate against the training step, beside accuracy.

      checkpoint= is the folder of a training that kept its models, as with rlt.train training.keep_every=25.
