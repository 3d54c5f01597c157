"""A model and a batch to sums for each example."""
