defaults:
  - command
  - coconut_train_defaults
  - recipe: null
  - _self_

hydra:
  help:
    header: |-
      Train a small Coconut on generated stories, or fine-tune the GPT-2, Llama or Qwen named by base on the problems in data.

      Presets: recipe=natural|distilgpt2
