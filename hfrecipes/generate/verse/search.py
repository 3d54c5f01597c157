"""The default search for verse: many drafts of each line, of which the most natural goes on.

The processor alone lets the model write up to the last syllable and then forces a rhyme, whether or not one makes
sense there.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from math import inf
from typing import cast

import torch
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from hfrecipes.generate.constraint import end_tokens, keep_allowed
from hfrecipes.generate.engine import decode, unpadded
from hfrecipes.generate.fast.causal import WAIT, CausalStepper
from hfrecipes.generate.fast.stepper import can_step, completed
from hfrecipes.generate.verse.cursor import FormCursor
from hfrecipes.generate.verse.plan import VerseRequest, outline
from hfrecipes.generate.verse.processor import Subjects, VerseProcessor
from hfrecipes.language.lexicon import FUNCTION_WORDS, pronunciations
from hfrecipes.modeling.loading import bare_model

WIDTH = 10  # drafts extended in a step
_GATHERING_STEPS = 3  # spent on more near-complete drafts after the first
# How much a sampled token's own log-probability counts. Inside a line it trades variety for safe, likely phrases; but a
# last word that the model did not expect is what reads as filler.
_INNER_LIKELIHOOD, _ENDING_LIKELIHOOD = 0.15, 0.8
_FUNCTION_WORD, _REPEAT, _HEAVY = 0.8, 2.0, 2.0  # prices, in the units of a log-probability


# Chooses which drafts of a line to go on with.
# A draft is weighed by the probability that the model gave, at each step, to the tokens that the form allowed. A line
# that arrives at its rhyme by itself keeps nearly all of it, and a forced one very little. One pass of the model over a
# draft that lacks only its last word shows how well every rhyme would fit there. So the search first collects many such
# drafts, and only then lets them compete to end the line.


@dataclass(frozen=True)
class Draft:
    """A poem whose current line is being written."""

    cursor: FormCursor | None  # None after the end token
    tokens: tuple[int, ...] = ()
    weight: float = 0.0  # a logarithm, summed over the current line


@dataclass(frozen=True)
class Forecast:
    """What the model expects after a draft."""

    allowed: float  # the log-probability of all allowed tokens
    # Samples without replacement: a token, its log-probability among the allowed, and its rank with Gumbel noise.
    samples: list[tuple[int, float, float]]


@dataclass(frozen=True)
class Step:
    """A token that a draft may take next."""

    draft: Draft
    token: int
    weight: float
    priority: float

    def take(self, ends_poem: bool) -> Draft:
        before, tokens = self.draft.cursor, (*self.draft.tokens, self.token)
        if before is None or ends_poem:
            return Draft(None, tokens, self.weight)
        cursor = before.after(self.token)
        dullness = _price(cursor) if len(cursor.words) == len(before.words) + 1 else 0.0
        return Draft(cursor, tokens, self.weight - dullness)


class LineSearch:
    """The search for one line. Call `propose` and `review` in turn until `best` is set."""

    def __init__(self, start: Draft, forecast: Forecast) -> None:
        assert start.cursor is not None
        self._line = start.cursor.line
        self._inner: list[Step] = []  # from drafts that lack two syllables or more
        self._ending: list[Step] = []  # from the others, which wait until no inner step is left
        self._finished: list[tuple[Draft, Forecast]] = []
        self._gathered_for = 0
        self.best: tuple[Draft, Forecast] | None = None
        self._add(Draft(start.cursor, start.tokens), forecast)

    def propose(self) -> list[Step]:
        """The steps to try next."""
        pool = self._inner or self._ending
        pool.sort(key=lambda step: step.priority, reverse=True)
        chosen, pool[:] = pool[:WIDTH], pool[WIDTH:]
        return chosen

    def waiting(self) -> set[tuple[int, ...]]:
        """The tokens of each draft that a later step may go on from."""
        steps = self._inner + self._ending
        return {step.draft.tokens for step in steps} | {draft.tokens for draft, _ in self._finished}

    def review(self, steps: Sequence[Step], drafts: Sequence[Draft], forecasts: Sequence[Forecast]) -> None:
        """Take in the drafts that the proposed steps made."""
        closing = _near_end(steps[0].draft)
        # A draft is passed over once its children are on their way, unless it is one word from where a line can end.
        fertile = {id(step.draft) for step, draft in zip(steps, drafts, strict=True) if _near_end(draft)}
        self._inner = [step for step in self._inner if id(step.draft) in fertile]
        if closing:
            self._ending = []
        for draft, forecast in zip(drafts, forecasts, strict=True):
            self._add(draft, forecast)
        self._gathered_for += bool(self._ending or self._finished)
        if self._ending and self._gathered_for > _GATHERING_STEPS:
            self._inner = []
        if self._finished:
            # A weight only falls, so a step that is behind a finished line cannot win.
            leader = max(self._finished, key=lambda pair: pair[0].weight)
            self._inner = [step for step in self._inner if step.weight > leader[0].weight]
            self._ending = [step for step in self._ending if step.weight > leader[0].weight]
            if not self._inner and not self._ending:
                self.best = leader

    def _add(self, draft: Draft, forecast: Forecast) -> None:
        if draft.cursor is None or draft.cursor.line > self._line:
            self._finished.append((draft, forecast))
            return
        pool, share = (self._ending, _ENDING_LIKELIHOOD) if draft.cursor.near_end else (self._inner, _INNER_LIKELIHOOD)
        weight = draft.weight + forecast.allowed
        pool += [Step(draft, token, weight + share * score, weight + rank) for token, score, rank in forecast.samples]


def _price(cursor: FormCursor) -> float:
    """Of the last word. Small words fit any metre, so without a price the search would write little else."""
    *earlier, word = cursor.words
    price = _FUNCTION_WORD if word in FUNCTION_WORDS else _REPEAT * (word in earlier)
    if cursor.between_far_beats and pronunciations(word)[0].syllables == 1:
        price = 0.0 if word in FUNCTION_WORDS else price + _HEAVY
    return price + _REPEAT * (bool(earlier) and (earlier[-1], word) in pairwise(earlier))


def _near_end(draft: Draft) -> bool:
    return draft.cursor is None or draft.cursor.near_end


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
    config = completed(config, model.generation_config)
    config.max_length, config.eos_token_id = None, end_tokens(tokenizer, config.eos_token_id)
    may_draft = config.do_sample and not (config.no_repeat_ngram_size or model.config.is_encoder_decoder)
    drafting = may_draft and can_step(model, unpadded(inputs), config)
    drafted = [drafting and (asked.has_template or not asked.form.is_free) for asked in map(outline, requests)]
    poems = {}
    for is_drafted in (True, False):
        if rows := [row for row, kind in enumerate(drafted) if kind == is_drafted]:
            asked, own = [requests[row] for row in rows], {name: value[rows] for name, value in inputs.items()}
            processor = VerseProcessor(tokenizer, asked, config.max_new_tokens, eos_token_id=config.eos_token_id)
            start = 1 if model.config.is_encoder_decoder else own["input_ids"].shape[1]
            steering = Subjects(model, tokenizer, [subjects[row] if subjects else "" for row in rows], start)
            if is_drafted:
                poems[True] = iter(_draft(bare_model(model), unpadded(own), processor, steering, config))
            else:
                poems[False] = iter(decode(model, tokenizer, own, config, processor, steering))
    return [poem for kind in drafted for poem in islice(poems[kind], config.num_return_sequences)]


@torch.no_grad()
def _draft(
    model: PreTrainedModel,
    prompts: Sequence[list[int]],
    processor: VerseProcessor,
    steering: Subjects,
    config: GenerationConfig,
) -> list[list[int]]:
    """Each poem is one row of the stepper, so its drafts share the keys and values of the lines before."""
    rows = [row for row in range(len(prompts)) for _ in range(config.num_return_sequences)]
    stepper = CausalStepper(model, [prompts[row] for row in rows])
    starts = [Draft(cast(FormCursor, processor.starts[row])) for row in rows]
    logits = steering.steer(stepper.logits, rows, [()] * len(rows))
    searches = dict(enumerate(map(LineSearch, starts, _forecast(starts, logits, processor, config))))
    places = {(poem, start.tokens): poem for poem, start in enumerate(starts)}  # among the stepper's sequences
    poems: list[list[int]] = [[] for _ in rows]
    while searches:
        proposals, fed = {poem: line.propose() for poem, line in searches.items()}, []
        for poem, steps in proposals.items():
            fed += [(poem, tokens, WAIT) for tokens in searches[poem].waiting()]
            fed += [(poem, step.draft.tokens, step.token) for step in steps]
        logits = stepper.step(*torch.tensor([(places[poem, tokens], token) for poem, tokens, token in fed]).T)
        places = {(poem, old if new == WAIT else (*old, new)): at for at, (poem, old, new) in enumerate(fed)}
        drafts = [step.take(step.token in processor.end_tokens) for step in chain(*proposals.values())]
        owners = [rows[poem] for poem, steps in proposals.items() for _ in steps]
        logits = steering.steer(logits, owners, [draft.tokens for draft in drafts])
        made, forecasts = iter(drafts), iter(_forecast(drafts, logits, processor, config))
        for poem, steps in proposals.items():
            line = searches[poem]
            line.review(steps, list(islice(made, len(steps))), list(islice(forecasts, len(steps))))
            if line.best and line.best[0].cursor:
                searches[poem] = LineSearch(*line.best)
            elif line.best:
                poems[poem] = list(line.best[0].tokens)
                del searches[poem]
    return poems


def _forecast(
    drafts: Sequence[Draft], logits: torch.Tensor, processor: VerseProcessor, config: GenerationConfig
) -> list[Forecast]:
    """Apply the form, then temperature, top-k and top-p as `generate` does, and draw samples for each draft."""
    scores = logits.log_softmax(dim=1, dtype=torch.float32)
    kept = keep_allowed(scores, processor.mask([draft.cursor for draft in drafts], scores))
    best, tokens = kept.log_softmax(dim=1).topk(min(config.top_k or kept.shape[1], kept.shape[1]))
    allowed = kept.gather(1, tokens[:, :1]) - best[:, :1]  # the log of their summed probability
    tempered = (best / config.temperature).log_softmax(dim=1)
    if config.top_p < 1:
        tempered[:, 1:].masked_fill_(tempered.exp().cumsum(dim=1)[:, :-1] >= config.top_p, -inf)
    noise = torch.empty_like(tempered).exponential_().clamp(min=1e-20).log()
    ranks, places = (tempered - noise).topk(min(2 * WIDTH, tempered.shape[1]))
    columns = tokens.gather(1, places).tolist(), best.gather(1, places).tolist(), ranks.tolist()
    return [
        Forecast(total, [sample for sample in zip(*row, strict=True) if sample[2] > -inf])
        for total, *row in zip(allowed[:, 0].tolist(), *columns, strict=True)
    ]
