kind: rlt
feedback_interval: 4
