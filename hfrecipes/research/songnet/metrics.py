"""SongNet's metrics of format, rhyme, variety and integrity. A poem is a list of lines, each with its closing mark."""

import math
from collections.abc import Sequence

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

from hfrecipes.modeling.loading import load_model
from hfrecipes.modeling.opening import open_model
from hfrecipes.recipe.spec import Pretrained
from hfrecipes.research.songnet.patterns import MARKS, rhyming_lines, shape

Poems = Sequence[Sequence[str]]


def format_f1(outputs: Poems, references: Poems) -> dict[str, float]:
    """A hit is a line with the length and marks of the reference's line of that number. Stopping early costs recall."""
    counts = [
        (sum(shape(a) == shape(b) for a, b in zip(output, reference, strict=False)), len(output), len(reference))
        for output, reference in zip(outputs, references, strict=True)
    ]
    return _f1("format", counts)


def rhyme_f1(outputs: Poems, references: Poems) -> dict[str, float]:
    """A hit is a line number that rhymes in both the output and the reference."""
    pairs = [
        (rhyming_lines(output), rhyming_lines(reference)) for output, reference in zip(outputs, references, strict=True)
    ]
    return _f1("rhyme", [(len(found & wanted), len(found), len(wanted)) for found, wanted in pairs])


def distinct(outputs: Poems) -> dict[str, float]:
    """Different characters, and adjacent pairs within a poem, over their totals."""
    texts = ["".join(lines) for lines in outputs]
    values = {}
    for size in (1, 2):
        grams = [[text[at : at + size] for at in range(len(text) - size + 1)] for text in texts]
        pooled = [gram for poem in grams for gram in poem]
        values[f"macro_distinct_{size}"] = _mean([_share(len(set(poem)), len(poem)) for poem in grams])
        values[f"micro_distinct_{size}"] = _share(len(set(pooled)), len(pooled))
    return values


def _f1(name: str, counts: Sequence[tuple[int, int, int]]) -> dict[str, float]:
    """From each poem's hits, and its sizes in the output and in the reference."""
    precision = _mean([_share(hits, found) for hits, found, _ in counts])
    recall = _mean([_share(hits, wanted) for hits, _, wanted in counts])
    hits, found, wanted = (sum(column) for column in zip(*counts, strict=True))
    return {
        f"{name}_macro_f1": _share(2 * precision * recall, precision + recall),
        f"{name}_micro_f1": _share(2 * hits, found + wanted),
    }


def _share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def _mean(values: Sequence[float]) -> float:
    return _share(sum(values), len(values))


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
