"""From a row of facts to a text."""
