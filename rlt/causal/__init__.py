"""For every model: outcomes, intervals, checks, controls, probes, lenses and subspaces."""
