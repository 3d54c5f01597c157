"""Finds how many tokens a model takes."""

from typing import Any


def most_tokens(config: Any) -> int | None:
    config = config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None)
    if not positions or positions < 0:
        return None
    if config.model_type in ("roberta", "xlm-roberta", "camembert", "longformer", "mpnet"):
        positions -= config.pad_token_id + 1  # They number positions from just past the padding id.
    return int(positions)
