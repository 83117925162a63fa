# Each model gets the same 1,400 batches of 16 x 96 tokens. For 65 different characters, their sizes are equal within 2%.
name: text
conditions:
  rlt:
    task: text
    model: rlt
    commands:
      - rlt.train task=text_study model.width=96 model.heads=3
      - &swap rlt.swap_text
  rlt0:
    task: text
    model: rlt0
    commands: [rlt.train task=text_study model=rlt0 model.width=96 model.heads=3 model.mlp_width=288, *swap]
  gru:
    task: text
    model: gru
    commands: [rlt.train task=text_study model=gru model.width=154, *swap]
  transformer:
    task: text
    model: transformer
    commands:
      - rlt.train task=text_study model=transformer model.width=96 model.heads=3 model.encoder_depth=3 model.mlp_width=208
      - *swap
