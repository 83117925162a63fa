"""The published study's experiments: `measure` gives trials, and `analyse` a report from nothing but those."""
