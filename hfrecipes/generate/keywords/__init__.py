"""Every keyword in the output: the processor, and the search that keeps beams at each level of coverage."""
