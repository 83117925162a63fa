"""The RLT and its controls. They know nothing of tasks, training or runs."""
