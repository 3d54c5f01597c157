"""JSON fields from a text."""
