"""Labels and numbers for a text."""
