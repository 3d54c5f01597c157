"""Reads and writes a run's folder, atomically and with a format version."""
