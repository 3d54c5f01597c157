"""Pure functions of outputs and references."""
