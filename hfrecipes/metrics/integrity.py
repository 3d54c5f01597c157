"""SongNet's integrity: whether lines end where a sentence could, to a model that knows no template."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from hfrecipes.language.ci import MARKS


def integrity(model: Any, tokenizer: Any, texts: Sequence[str]) -> float:
    """The perplexity of the closing marks alone under a causal model. Lower is better."""
    nll, marks = 0.0, 0
    for text in texts:
        limit = getattr(model.config, "max_position_embeddings", None)
        encoded = tokenizer(text, return_offsets_mapping=True, truncation=bool(limit), max_length=limit)
        # A mark may be several tokens. They add up, and it counts once.
        spans = list(enumerate(encoded["offset_mapping"]))[1:]
        ends = {at: end for at, (start, end) in spans if end > start and text[end - 1] in MARKS}
        if not ends:
            continue
        ids, places = torch.tensor(encoded["input_ids"], device=model.device), torch.tensor(list(ends))
        with torch.no_grad():
            logits = model(ids[None]).logits[0, places - 1].float()
        nll += float(torch.nn.functional.cross_entropy(logits, ids[places], reduction="sum"))
        marks += len(set(ends.values()))
    return math.exp(nll / marks) if marks else math.inf
