"""Where models and experiments meet: the protocol, sites, arms, the one function that runs an arm, and answers."""
