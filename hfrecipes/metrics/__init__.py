"""Task metrics: pure functions of text, and their `evaluate` wrappers."""
