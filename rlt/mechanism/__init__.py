"""The experiments, one file each: `measure` gives trials, and `section` reads nothing but trials.

None names a model. `suite` runs them on any `Looped` model, and `programs` has the presets for models of a task.
"""
