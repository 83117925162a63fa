kind: transformer
encoder_depth: 3
mlp_width: 144
