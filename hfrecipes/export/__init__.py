"""Writes a model in another engine's format, and runs it there."""
