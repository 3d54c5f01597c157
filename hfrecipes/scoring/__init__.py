"""Turns a model and a batch into per-example sums, computing only what is scored."""
