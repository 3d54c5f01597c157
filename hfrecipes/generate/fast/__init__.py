"""Decoding loops for a CPU, which give the outputs of `generate` in less time."""
