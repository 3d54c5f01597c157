"""Chooses which drafts of a line to go on with.

A draft is weighed by the probability that the model gave, at each step, to the tokens that the form allowed. A line
that arrives at its rhyme by itself keeps nearly all of it, and a forced one very little. One pass of the model over a
draft that lacks only its last word shows how well every rhyme would fit there. So the search first collects many such
drafts, and only then lets them compete to end the line.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from hfrecipes.generate.verse.cursor import FormCursor
from hfrecipes.generate.verse.tree import Branch
from hfrecipes.language.diction import FUNCTION_WORDS
from hfrecipes.language.lexicon import pronunciations

WIDTH = 10  # drafts extended in a step
_GATHERING_STEPS = 3  # spent on more near-complete drafts after the first
# How much a sampled token's own log-probability counts. Inside a line it trades variety for safe, likely phrases; but a
# last word that the model did not expect is what reads as filler.
_INNER_LIKELIHOOD, _ENDING_LIKELIHOOD = 0.15, 0.8
_FUNCTION_WORD, _REPEAT, _HEAVY = 0.8, 2.0, 2.0  # prices, in the units of a log-probability


@dataclass(frozen=True)
class Draft:
    """A poem whose current line is being written."""

    cursor: FormCursor | None  # None after the end token
    tokens: tuple[int, ...] = ()
    weight: float = 0.0  # a logarithm, summed over the current line
    path: Branch = ()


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

    def take(self, path: Branch, ends_poem: bool) -> Draft:
        before, tokens = self.draft.cursor, (*self.draft.tokens, self.token)
        if before is None or ends_poem:
            return Draft(None, tokens, self.weight, path)
        cursor = before.after(self.token)
        dullness = _price(cursor) if len(cursor.words) == len(before.words) + 1 else 0.0
        return Draft(cursor, tokens, self.weight - dullness, path)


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
