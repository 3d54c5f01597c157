"""The scoring loop and the verdict."""
