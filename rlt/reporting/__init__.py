"""How a report is shown: its page, the style and layout of its figures, its LaTeX tables, and the words it explains."""
