kind: rlt
