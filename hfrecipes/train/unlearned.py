"""Finds the special tokens that a model must write and has never learned to, which adapters alone cannot mend."""

import logging
import math

import torch
from transformers import PreTrainedModel

from hfrecipes.compute.probes import probing
from hfrecipes.tasks.dataset import Examples

logger = logging.getLogger("hfrecipes")

EXAMPLES = 8
TIMES_CHANCE = 10
"""A token that is due, and gets less than this many times an even share of the probability, counts as unlearned."""


def unlearned_tokens(model: PreTrainedModel, examples: Examples) -> list[int]:
    spec = examples.spec
    if not examples.task.predictor.writes_text or spec.is_encoder_decoder:
        return []
    markers = {*spec.tokenizer.added_tokens_decoder, spec.end_id} - {spec.tokenizer.unk_token_id, *spec.new_token_ids}
    log_probs: dict[int, list[float]] = {}
    for at in _short_examples(examples):
        example = examples[at].sequences[0]
        due = [(place, label) for place, label in enumerate((example.labels or [])[1:]) if label in markers]
        if not due:
            continue
        with probing(model):
            logits = model(input_ids=torch.tensor([example.input_ids]), use_cache=False).logits[0]
        for place, token in due:
            log_probs.setdefault(token, []).append(float(logits[place].float().log_softmax(0)[token]))
    least = math.log(TIMES_CHANCE / len(spec.tokenizer))
    found = sorted(token for token, values in log_probs.items() if sum(values) / len(values) < least)
    if found:
        spelled = ", ".join(spec.spell([token]) for token in found)
        logger.info(f"{spec.name} has not learned to write {spelled}, so those embeddings are trained too.")
    return found


def _short_examples(examples: Examples) -> list[int]:
    """Spread over the shorter half: these are quick to run, and not cut before their end."""
    lengths = examples.stats.lengths
    by_length = sorted(range(len(lengths)), key=lengths.__getitem__)[: len(lengths) // 2 + 1]
    return by_length[:: math.ceil(len(by_length) / EXAMPLES)]
