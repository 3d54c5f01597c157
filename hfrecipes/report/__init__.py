"""Renders a run folder as a page, a card or a table, and uploads it. It computes nothing."""
