"""Training with Lightning: a resumable loop for every package, and the RLT's curriculum on top of it."""
