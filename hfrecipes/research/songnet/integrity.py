"""SongNet's integrity: whether lines end where a sentence could, to a model that knows no template."""

import math
from collections.abc import Sequence

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

from hfrecipes.modeling.loading import load_model
from hfrecipes.modeling.opening import open_model
from hfrecipes.recipe.spec import Pretrained
from hfrecipes.research.songnet.patterns import MARKS


def load_judge(name: str) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    spec = open_model(Pretrained(name))
    return load_model(AutoModelForCausalLM, spec, torch.float32), spec.tokenizer


def integrity(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> float:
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
