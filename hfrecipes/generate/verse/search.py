"""The default search for verse: many drafts of each line, of which the most natural goes on.

The processor alone lets the model write up to the last syllable and then forces a rhyme, whether or not one makes
sense there.
"""

import copy
from collections.abc import Mapping, Sequence
from itertools import chain, islice
from math import inf
from typing import cast

import torch
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from hfrecipes.generate.constraint import keep_allowed
from hfrecipes.generate.decoding import decode
from hfrecipes.generate.verse.cursor import FormCursor
from hfrecipes.generate.verse.drafts import WIDTH, Draft, Forecast, LineSearch
from hfrecipes.generate.verse.processor import VerseProcessor, token_budget
from hfrecipes.generate.verse.request import VerseRequest, outline
from hfrecipes.generate.verse.subject import Subjects
from hfrecipes.generate.verse.tree import DraftTree, can_branch
from hfrecipes.modeling import compat

# The fields that this search reads itself, or that have no bearing on it.
_HONOURED = frozenset(
    [
        "do_sample", "temperature", "top_k", "top_p", "max_new_tokens", "max_length", "num_return_sequences",
        "bos_token_id", "eos_token_id", "pad_token_id", "use_cache", "transformers_version", "cache_implementation",
        compat.GENERATION_ORIGIN,
    ]
)  # fmt: skip


def search(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    inputs: Mapping[str, torch.Tensor],
    requests: Sequence[VerseRequest],
    config: GenerationConfig,
    subjects: Sequence[str] = (),
) -> list[list[int]]:
    """The new tokens of `config.num_return_sequences` poems for each left-padded row, with their end tokens.

    Greedy decoding, beams, free verse and settings beyond plain sampling go through `generate` with the processor.
    Only free verse of no set length can run out of tokens, and it then has no end token.
    """
    config = copy.deepcopy(config)
    config.update(**model.generation_config.to_diff_dict(), defaults_only=True)
    config.max_new_tokens = config.max_new_tokens or max(token_budget(tokenizer, request) for request in requests)
    drafting = _is_plain_sampling(config) and can_branch(model, inputs["input_ids"].shape[1] + config.max_new_tokens)
    drafted = [drafting and (asked.has_template or not asked.form.is_free) for asked in map(outline, requests)]
    poems = {}
    for is_drafted in (True, False):
        if rows := [row for row, kind in enumerate(drafted) if kind == is_drafted]:
            asked, own = [requests[row] for row in rows], {name: value[rows] for name, value in inputs.items()}
            processor = VerseProcessor(tokenizer, asked, config.max_new_tokens, eos_token_id=config.eos_token_id)
            config.eos_token_id = processor.end_tokens
            start = 1 if model.config.is_encoder_decoder else own["input_ids"].shape[1]
            steering = Subjects(model, tokenizer, [subjects[row] if subjects else "" for row in rows], start)
            if is_drafted:
                poems[True] = iter(_draft(model, own, processor, steering, config))
            else:
                poems[False] = iter(decode(model, tokenizer, own, config, processor, steering))
    return [poem for kind in drafted for poem in islice(poems[kind], config.num_return_sequences or 1)]


def _is_plain_sampling(config: GenerationConfig) -> bool:
    defaults = compat.generation_defaults()
    settings = {name: value for name, value in config.to_diff_dict().items() if name not in _HONOURED}
    return bool(config.do_sample) and all(
        value in (None, defaults.get(name, False)) for name, value in settings.items()
    )


@torch.no_grad()
def _draft(
    model: PreTrainedModel,
    inputs: Mapping[str, torch.Tensor],
    processor: VerseProcessor,
    steering: Subjects,
    config: GenerationConfig,
) -> list[list[int]]:
    tree = DraftTree(model, inputs)
    rows = [row for row in range(len(tree.logits)) for _ in range(config.num_return_sequences or 1)]
    tree.select(rows)
    starts = [Draft(cast(FormCursor, processor.starts[row])) for row in rows]
    logits = steering.steer(tree.logits[rows], rows, [()] * len(rows))
    searches = dict(enumerate(map(LineSearch, starts, _forecast(starts, logits, processor, config))))
    poems: list[list[int]] = [[] for _ in rows]
    while searches:
        proposals = [line.propose() for line in searches.values()]
        paths, logits = tree.feed([[(step.draft.path, step.token) for step in steps] for steps in proposals])
        taken = zip(chain.from_iterable(proposals), paths, strict=True)
        drafts = [step.take(path, step.token in processor.end_tokens) for step, path in taken]
        owners = [rows[poem] for poem, steps in zip(searches, proposals, strict=True) for _ in steps]
        logits = steering.steer(logits, owners, [draft.tokens for draft in drafts])
        made, forecasts = iter(drafts), iter(_forecast(drafts, logits, processor, config))
        for row, ((poem, line), steps) in enumerate(zip(list(searches.items()), proposals, strict=True)):
            line.review(steps, list(islice(made, len(steps))), list(islice(forecasts, len(steps))))
            if line.best and line.best[0].cursor:
                tree.accept(row, line.best[0].path)
                searches[poem] = LineSearch(*line.best)
            elif line.best:
                poems[poem] = list(line.best[0].tokens)
        going_on = [row for row, poem in enumerate(searches) if not poems[poem]]
        searches = {poem: line for poem, line in searches.items() if not poems[poem]}
        if searches:
            tree.select(going_on)
    return poems


def _forecast(
    drafts: Sequence[Draft], logits: torch.Tensor, processor: VerseProcessor, config: GenerationConfig
) -> list[Forecast]:
    """Apply the form, then temperature, top-k and top-p as `generate` does, and draw samples for each draft."""
    scores = logits.log_softmax(dim=1, dtype=torch.float32)
    kept = keep_allowed(scores, processor.mask([draft.cursor for draft in drafts], scores))
    top_k = compat.generation_defaults()["top_k"] if config.top_k is None else config.top_k
    best, tokens = kept.log_softmax(dim=1).topk(min(top_k or kept.shape[1], kept.shape[1]))
    allowed = kept.gather(1, tokens[:, :1]) - best[:, :1]  # the log of their summed probability
    tempered = (best / (config.temperature or 1.0)).log_softmax(dim=1)
    if config.top_p is not None and config.top_p < 1:
        tempered[:, 1:].masked_fill_(tempered.exp().cumsum(dim=1)[:, :-1] >= config.top_p, -inf)
    noise = torch.empty_like(tempered).exponential_().clamp(min=1e-20).log()
    ranks, places = (tempered - noise).topk(min(2 * WIDTH, tempered.shape[1]))
    columns = tokens.gather(1, places).tolist(), best.gather(1, places).tolist(), ranks.tolist()
    return [
        Forecast(total, [sample for sample in zip(*row, strict=True) if sample[2] > -inf])
        for total, *row in zip(allowed[:, 0].tolist(), *columns, strict=True)
    ]
