"""ELECTRA: pre-training by telling replaced tokens from the original ones."""
