"""Vectors for search."""
