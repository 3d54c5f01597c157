"""The Python API, which the CLI only parses for and prints."""
