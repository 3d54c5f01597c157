"""Runs a model fast: packing, the chunked head and CPU kernels, each behind a probe against its own `forward`."""
