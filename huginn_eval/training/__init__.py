"""Training the small models, and the matched comparison."""
