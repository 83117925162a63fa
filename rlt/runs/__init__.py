"""For every model: the run folder, W&B, figures and the HTML report."""
