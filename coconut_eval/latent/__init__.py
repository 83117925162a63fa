"""The loop over latent slots, its tokens, and the model that users hold."""
