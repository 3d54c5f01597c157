"""A logits processor that makes plain `model.generate` use every keyword."""

import math
from collections.abc import Sequence
from itertools import zip_longest

import torch
from transformers import PreTrainedTokenizerBase

from hfrecipes.errors import UserError
from hfrecipes.generate.constraint import Constraint, end_tokens, vocabulary_of
from hfrecipes.generate.keywords.gate import BANNED_BELOW, Gate, fit
from hfrecipes.generate.keywords.tracker import Coverage, Tracker
from hfrecipes.language.keywords import Restrictions

# In nats. Left alone, a model puts off the keywords it finds hard until the gate forces them all at the end.
_NUDGE = 6.0  # For a keyword. It grows with the wait, and reaches this when a keyword has had its share of the budget.
_FINISH = 4.0  # For going on with a keyword, in step with how much of it is written.
_STOP_PENALTY = 8.0  # For ending a sentence while keywords are missing.
_JOIN_PENALTY = 3.0  # For turning "cat" into "catalog".
_USUAL_LENGTHS = 2  # Keywords share at most this many. A keyword tends to come when half of its share has gone by.
_SENTENCE_TOKENS = 64  # A budget above this is for several sentences, and the stop penalty fades.
LAST_RESORT = -30.0  # For a token that restrictions need, and that something else has banned.
_VETTED = 50


class KeywordProcessor(Constraint[Coverage]):
    """Guarantees that each output covers the keywords of its row, and steers them into the sentence on the way.

    `keywords` has one list for each row of the batch. `max_new_tokens` must be no more than `generate` is given, and
    `eos_token_id` is needed only where generation stops at something other than a special token. With `exact`, no
    inflection counts. `usual_tokens` is a typical output's length, for a budget that is far above it.
    `restrictions` has one `Restrictions` for each row, with words to avoid and a length.

    Raises UserError for keywords that the vocabulary cannot write or the budget cannot hold.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        keywords: Sequence[Sequence[str]],
        max_new_tokens: int,
        *,
        exact: bool = False,
        eos_token_id: int | Sequence[int] | None = None,
        usual_tokens: int | None = None,
        restrictions: Sequence[Restrictions] = (),
    ) -> None:
        if restrictions and len(restrictions) != len(keywords):
            raise UserError(f"There are {len(restrictions)} restrictions for {len(keywords)} rows. Give one for each.")
        vocabulary, ends = vocabulary_of(tokenizer), end_tokens(tokenizer, eos_token_id)
        self.gate = Gate(vocabulary, max_new_tokens, ends)
        self.trackers = [
            Tracker(vocabulary, row, max_new_tokens, exact, ends, own)
            for row, own in zip_longest(keywords, restrictions)
        ]
        super().__init__([tracker.start for tracker in self.trackers], ends)
        self._budget = max_new_tokens
        self._span = _USUAL_LENGTHS * usual_tokens if usual_tokens else math.inf
        self._features = torch.empty(0)

    def advance(self, row: int, state: Coverage, token: int) -> Coverage | None:
        return self.trackers[row].allowed(state, token) if self.step + 1 < self._budget else None

    def restrict(self, rows: Sequence[int], states: Sequence[Coverage | None], scores: torch.Tensor) -> torch.Tensor:
        outputs = [(self.trackers[row], state or Coverage(missing=0)) for row, state in zip(rows, states, strict=True)]
        scores = scores.to(torch.float32, copy=True)
        moves = self.gate.apply(scores, outputs, self.step)

        places: list[int] = []
        tokens: list[int] = []
        values, penalties = [], []
        for row, ((tracker, coverage), found) in enumerate(zip(outputs, moves, strict=True)):
            allowance = (self._budget - self.step + coverage.waited) / (coverage.missing.bit_count() + 1)
            allowance = min(allowance, self._span / (tracker.start.missing.bit_count() + 1))
            nudge = _NUDGE * coverage.waited / allowance
            nudged: dict[int, tuple[float, float]] = {}
            for move, score in found:
                bonus = (nudge + _FINISH * move.begun) * move.share
                nudged[move.token] = max((score + bonus, score), nudged.get(move.token, (score, score)))
            # Beams add scores up. Unless they are normalised again, a beam could earn by starting keywords.
            shift = _growth(list(nudged.values()))
            places += [row] * len(nudged)
            tokens += nudged
            values += [after - shift for after, _ in nudged.values()]
            stop = _STOP_PENALTY * min(1, _SENTENCE_TOKENS / self._budget) if coverage.missing else 0.0
            penalties.append([shift, stop, _JOIN_PENALTY if coverage.pending else 0.0])

        if self._features.shape[1:] != scores.shape[1:] or self._features.device != scores.device:
            stops, joins = fit(self.gate.kinds.stops, scores), fit(self.gate.kinds.joins, scores)
            self._features = torch.stack([torch.ones_like(stops), stops, joins]).float()
        scores.addmm_(scores.new_tensor(penalties), self._features, alpha=-1)  # All three in one pass over the head.
        scores[places, tokens] = scores.new_tensor(values)
        for row, ((tracker, _), state) in enumerate(zip(outputs, states, strict=True)):
            if state and tracker.restrictions:
                _keep_vetted(scores[row], tracker, state)
        return scores


def _keep_vetted(scores: torch.Tensor, tracker: Tracker, coverage: Coverage) -> None:
    """Restrictions are checked token by token, so only the likeliest tokens stay open."""
    sure, likeliest = tracker.sure_token(coverage), scores.topk(min(_VETTED, len(scores))).indices.tolist()
    kept = [sure, *(token for token in likeliest if token != sure and tracker.allowed(coverage, token))]
    values = scores[kept]
    values[0] = values[0].clamp(min=min(float(values.max()), 0) + LAST_RESORT if values.max() > BANNED_BELOW else 0)
    scores.fill_(-torch.inf)[kept] = values


def _growth(changes: list[tuple[float, float]]) -> float:
    """The log of the total probability once some log-probabilities have risen, given as (after, before).

    Greedy search and sampling pass raw logits, and no shift of a whole row changes what they do.
    """
    top = max([0.0, *(after for after, _ in changes)])
    gained = sum(math.exp(after - top) - math.exp(before - top) for after, before in changes)
    return top + math.log(max(math.exp(-top) + gained, 1e-30))


def refusal(
    tokenizer: PreTrainedTokenizerBase,
    keywords: Sequence[str],
    max_new_tokens: int,
    *,
    exact: bool = False,
    restrictions: Restrictions | None = None,
) -> str | None:
    """Why one row's keywords cannot be guaranteed, or None when they can."""
    try:
        Tracker(vocabulary_of(tokenizer), keywords, max_new_tokens, exact, end_tokens(tokenizer, None), restrictions)
    except UserError as error:
        return str(error)
    return None
