"""Loads, adapts, prompts and saves models, under one policy for every command."""
