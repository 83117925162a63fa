"""Experiments on the channels of a recurrent model: accuracy, interchanges, probes, lenses and traces."""
