"""Uses a model on inputs, in batches."""
