"""Facts about words and verse that metrics and constraints share. Nothing here imports torch."""
