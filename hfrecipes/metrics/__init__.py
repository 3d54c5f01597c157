"""Outputs and references to figures."""
