"""English verse in a form: the processor, and the search that drafts each line."""
