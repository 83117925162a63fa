"""From a name, a path or a hub id to a model. No stored code is ever run."""
