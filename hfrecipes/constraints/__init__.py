"""Logits processors that guarantee keywords or a verse form, and the search around them."""
