# Each model tries every recipe on the search's seed, and is then trained with the one that did best in validation.
name: controls
search:
  adamw: training.optimizer=adamw
  adamw_windows: training.optimizer=adamw model.encoder_window=4 model.memory_window=4
  muon: training.optimizer=muon training.learning_rate=4e-3
  muon_windows: training.optimizer=muon training.learning_rate=4e-3 model.encoder_window=4 model.memory_window=4
conditions:
  parity_rlt:
    task: parity
    model: rlt
    commands: [rlt.train task=parity model=rlt tuned=searched]
  parity_rlt2:
    task: parity
    model: rlt2
    commands: [rlt.train task=parity model=rlt2 tuned=searched]
  parity_rlt0:
    task: parity
    model: rlt0
    commands: [rlt.train task=parity model=rlt0 tuned=searched]
  parity_gru:
    task: parity
    model: gru
    commands: [rlt.train task=parity model=gru tuned=searched]
  parity_transformer:
    task: parity
    model: transformer
    commands: [rlt.train task=parity model=transformer tuned=searched]
  s5_swaps_rlt:
    task: s5_swaps
    model: rlt
    commands: [rlt.train task=s5_swaps model=rlt tuned=searched]
  s5_swaps_rlt2:
    task: s5_swaps
    model: rlt2
    commands: [rlt.train task=s5_swaps model=rlt2 tuned=searched]
  s5_swaps_rlt0:
    task: s5_swaps
    model: rlt0
    commands: [rlt.train task=s5_swaps model=rlt0 tuned=searched]
  s5_swaps_gru:
    task: s5_swaps
    model: gru
    commands: [rlt.train task=s5_swaps model=gru tuned=searched]
  s5_swaps_transformer:
    task: s5_swaps
    model: transformer
    commands: [rlt.train task=s5_swaps model=transformer tuned=searched]
