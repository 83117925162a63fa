"""Studies: many runs over conditions and seeds, and one report of their spread."""
