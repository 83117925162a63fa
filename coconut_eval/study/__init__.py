"""What the study's experiments share, and its published figures."""
