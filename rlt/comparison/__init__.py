"""Finished runs of one experiment side by side, told apart by their settings and averaged over their seeds."""
