"""Reads rows, checks their columns, splits them, and counts what was dropped and why."""
