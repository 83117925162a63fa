"""Coconut's curriculum, and the two commands that train with it."""
