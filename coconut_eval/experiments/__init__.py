"""One module for each experiment: `measure(study)` gives trials, and `analyse(trials)` a report from them."""
