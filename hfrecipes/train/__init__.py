"""The Trainer, its arguments and its examples."""
