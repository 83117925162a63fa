name: lookup
conditions:
  rlt_4_keys:
    task: lookup
    model: rlt
    commands: [rlt.train task=lookup, &swap "rlt.intervene lengths=[16]"]
  rlt_16_keys:
    task: lookup
    model: rlt
    commands: [rlt.train task=lookup task.options.keys=16 training.max_steps=6000, *swap]
  rlt_unlimited_4_keys:
    task: lookup
    model: rlt_unlimited
    commands: [rlt.train task=lookup model.encoder_window=null, *swap]
  gru_4_keys:
    task: lookup
    model: gru
    commands: [rlt.train task=lookup model=gru, *swap]
  gru_16_keys:
    task: lookup
    model: gru
    commands: [rlt.train task=lookup model=gru task.options.keys=16 training.max_steps=6000, *swap]
