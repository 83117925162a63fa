kind: gru
width: 104
encoder_depth: 2
