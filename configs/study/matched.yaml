# Every model gets 1,500 steps of 64 register programs with Muon, of length 8 at most, and is tested at length 8.
name: matched
seeds: 5
conditions:
  rlt:
    model: rlt
    commands:
      - rlt.train tuned=matched
      - &swap rlt.intervene lengths=[8] pairs=256 sweep_pairs=256 controls=false held_out=true
  gru:
    model: gru
    commands: [rlt.train model=gru tuned=matched, *swap]
  coconut:
    model: coconut
    commands: [coconut_eval.matched steps=1500 batch_size=64]
  huginn:
    model: huginn
    commands: [huginn_eval.matched steps=1500 batch_size=64]
  ouro:
    model: ouro
    commands: [huginn_eval.matched family=ouro core=3 mlp_width=136 steps=1500 batch_size=64]
