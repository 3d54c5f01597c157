"""One file for each kind of task, and the parts that they are made of."""
