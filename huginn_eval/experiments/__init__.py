"""Each experiment is `measure`, which gives trials, and `section`, which reads nothing but trials."""
