"""What the depth families share: their sizes, their layers, one forward pass, and one adapter to the engine."""
