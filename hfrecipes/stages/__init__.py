"""The stages of a run, in their order, and which model of theirs ships."""
