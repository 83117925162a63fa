"""The presets for a model of a `Task`, whose pairs are programs that the task draws and solves."""
