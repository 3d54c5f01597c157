"""Recipes as values: finding them, loading them and changing their settings."""
