name: register
seeds: 10
conditions:
  rlt: {model: rlt, commands: [rlt.train, rlt.intervene, rlt.probe]}
  gru: {model: gru, seeds: 3, commands: [rlt.train model=gru, rlt.intervene, rlt.probe]}
  transformer: {model: transformer, seeds: 3, commands: [rlt.train model=transformer, rlt.intervene]}
  rlt_direct: {model: rlt, seeds: 3, commands: [rlt.train curriculum=direct, rlt.intervene]}
  gru_direct: {model: gru, seeds: 3, commands: [rlt.train model=gru curriculum=direct, rlt.intervene]}
  transformer_direct:
    {model: transformer, seeds: 3, commands: [rlt.train model=transformer curriculum=direct, rlt.intervene]}
