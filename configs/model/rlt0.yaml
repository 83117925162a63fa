kind: rlt
feedback_interval: 0
