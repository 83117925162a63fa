name: generalization
extra:
  rlt_train: programs=512
conditions:
  parity_rlt: {task: parity, model: rlt, commands: [rlt.train task=parity model=rlt]}
  parity_rlt2: {task: parity, model: rlt2, commands: [rlt.train task=parity model=rlt2]}
  parity_rlt0: {task: parity, model: rlt0, commands: [rlt.train task=parity model=rlt0]}
  parity_gru: {task: parity, model: gru, commands: [rlt.train task=parity model=gru]}
  parity_transformer: {task: parity, model: transformer, commands: [rlt.train task=parity model=transformer]}
  s5_swaps_rlt: {task: s5_swaps, model: rlt, commands: [rlt.train task=s5_swaps model=rlt]}
  s5_swaps_rlt2: {task: s5_swaps, model: rlt2, commands: [rlt.train task=s5_swaps model=rlt2]}
  s5_swaps_rlt0: {task: s5_swaps, model: rlt0, commands: [rlt.train task=s5_swaps model=rlt0]}
  s5_swaps_gru: {task: s5_swaps, model: gru, commands: [rlt.train task=s5_swaps model=gru]}
  s5_swaps_transformer: {task: s5_swaps, model: transformer, commands: [rlt.train task=s5_swaps model=transformer]}
  s5_swaps_rlt_unlimited:
    task: s5_swaps
    model: rlt_unlimited
    commands:
      - rlt.train task=s5_swaps model.encoder_window=null model.memory_window=null
  lookup_rlt: {task: lookup, model: rlt, commands: [rlt.train task=lookup model=rlt]}
  lookup_rlt2: {task: lookup, model: rlt2, commands: [rlt.train task=lookup model=rlt2]}
  lookup_rlt0: {task: lookup, model: rlt0, commands: [rlt.train task=lookup model=rlt0]}
  lookup_gru: {task: lookup, model: gru, commands: [rlt.train task=lookup model=gru]}
  lookup_transformer: {task: lookup, model: transformer, commands: [rlt.train task=lookup model=transformer]}
  lookup_rlt_unlimited:
    task: lookup
    model: rlt_unlimited
    commands:
      - rlt.train task=lookup model.encoder_window=null
      - rlt.evaluate programs=512 lengths=[16,32,64]
      - rlt.evaluate programs=512 lengths=[16,32,64] +keep.encoder_memory=20
      - rlt.evaluate programs=512 lengths=[16,32,64] +keep.encoder_kv=20
  mod5_rlt:
    task: mod5
    model: rlt
    commands: [rlt.train task=mod5 model=rlt, &swap "rlt.intervene lengths=[9] sweep=false controls=false"]
  mod5_rlt2: {task: mod5, model: rlt2, commands: [rlt.train task=mod5 model=rlt2]}
  mod5_rlt0: {task: mod5, model: rlt0, commands: [rlt.train task=mod5 model=rlt0]}
  mod5_gru: {task: mod5, model: gru, commands: [rlt.train task=mod5 model=gru]}
  mod5_transformer: {task: mod5, model: transformer, commands: [rlt.train task=mod5 model=transformer]}
  mod5_rlt_unlimited:
    task: mod5
    model: rlt_unlimited
    commands:
      - rlt.train task=mod5 model.encoder_window=null model.memory_window=null model.window=4
      - *swap
      - rlt.evaluate programs=512 lengths=[39,63,127]
      - rlt.evaluate programs=512 lengths=[39,63,127] +keep.encoder_memory=20
      - rlt.evaluate programs=512 lengths=[39,63,127] +keep.encoder_kv=20
  s5_rlt: {task: s5, model: rlt, seeds: 1, commands: [rlt.train task=s5]}
