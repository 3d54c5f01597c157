"""From a source to a target."""
