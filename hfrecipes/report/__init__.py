"""Renders a run folder as a page or a table, and computes nothing."""
