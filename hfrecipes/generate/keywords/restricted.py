"""Keeps an output within its restrictions too.

Each state carries a plan: tokens that finish the output with every keyword and no fault. A token is allowed only if
a plan is found after it, and a plan's own first token always is, so there is no dead end.
"""

import itertools
from collections.abc import Collection, Iterator, Sequence

from transformers import PreTrainedTokenizerBase

from hfrecipes.errors import UserError
from hfrecipes.generate.keywords.spelling import spellings
from hfrecipes.generate.keywords.tracker import Coverage, Tracker
from hfrecipes.language.keywords import covers, numbers_in
from hfrecipes.language.restrictions import Restrictions, count_words

Tokens = tuple[int, ...]


def tracker_for(
    tokenizer: PreTrainedTokenizerBase,
    keywords: Sequence[str],
    budget: int,
    exact: bool,
    ends: Collection[int],
    restrictions: Restrictions | None,
) -> Tracker:
    if restrictions:
        return RestrictedTracker(tokenizer, keywords, budget, exact, ends, restrictions)
    return Tracker(tokenizer, keywords, budget, exact, ends)


class RestrictedTracker(Tracker):
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        keywords: Sequence[str],
        budget: int,
        exact: bool,
        ends: Collection[int],
        restrictions: Restrictions,
    ) -> None:
        super().__init__(tokenizer, keywords, budget, exact, ends)
        self._tokenizer, self._restrictions, self._exact = tokenizer, restrictions, exact
        self._ends, self._room = ends, budget - 1  # The end token takes the last place.
        self._ways = [self._shortest_allowed(at, keyword) for at, keyword in enumerate(self.keywords)]
        self._numbers = numbers_in(restrictions.numbers_of or "")
        self._filler = next((token for token in self._single_words() if token not in ends), None)
        plan = next(self._plans(self.start, ()), None)
        if plan is None:
            raise UserError(self._why_not(budget))
        self.start = self.start._replace(plan=plan)

    def _text(self, tokens: Tokens) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _shortest_allowed(self, at: int, keyword: str) -> Tokens:
        ways = [way for starts in self._starts.values() for index, way in starts if index == at and way.anywhere]
        for way in sorted(ways, key=lambda way: (len(way.tokens), not way.plain)):
            if not (banned := self._restrictions.banned_in(self._text(way.tokens))):
                return way.tokens
        raise UserError(f"The keyword {keyword!r} cannot be written without {banned[0]!r}, which is to be avoided.")

    def _single_words(self) -> Iterator[int]:
        """Tokens that add one allowed word wherever they go."""
        for token, piece in enumerate(self._pieces if self._restrictions.words else ()):
            text = (piece or b"").decode(errors="replace")
            is_word = text.strip().isalpha() and count_words(f"x{text}{text}") == (3, 3)
            if is_word and not self._restrictions.banned_in(text * 3):
                yield token

    def _why_not(self, budget: int) -> str:
        tokens = tuple(itertools.chain(*self._ways))
        words, length = count_words(self._text(tokens))[1], self._restrictions.length
        if words > length[1]:
            return f"The keywords alone are {words} words, and the most allowed is {length[1]}. Allow more."
        if (needed := len(tokens) + max(0, length[0] - words) + 1) > budget:
            return f"The request needs {needed} tokens, but max_new_tokens is {budget}. Raise it, or ask for less."
        return "The keywords cannot stand together without a phrase that is to be avoided. Avoid less."

    def _plans(self, coverage: Coverage, tokens: Tokens) -> Iterator[Tokens]:
        begun = [(path.spelling.tokens[path.written :], path.keyword) for path in coverage.paths]
        for opening, keyword in itertools.chain(begun, [((), -1)], self._number_endings(coverage.tail)):
            missing = [way for at, way in enumerate(self._ways) if coverage.missing >> at & 1 and at != keyword]
            for order in (missing, missing[::-1]) if len(missing) > 1 else (missing,):
                plan = opening + tuple(itertools.chain(*order))
                text = self._text(tokens + plan)
                lacking = self._restrictions.length[0] - count_words(text)[0]
                if lacking > 0 and self._filler is not None:
                    plan += (self._filler,) * lacking
                    text = self._text(tokens + plan)
                if len(tokens + plan) <= self._room and self._is_whole(text):
                    yield plan

    def _is_whole(self, text: str) -> bool:
        if "\ufffd" in text or self._restrictions.faults(text):
            return False
        return all(covers(text, keyword, exact=self._exact) for keyword in self.keywords)

    def _number_endings(self, tail: str) -> Iterator[tuple[Tokens, int]]:
        """The rest of each allowed number that the text may be in the middle of."""
        for number in self._numbers:
            for cut in (cut for cut in range(1, len(number)) if tail.endswith(number[:cut])):
                for way in spellings(self._tokenizer, number[cut:], exact=True):
                    yield from [] if way.anywhere else [(way.tokens, -1)]

    def allowed(self, coverage: Coverage, token: int) -> Coverage | None:
        if token in self._ends:
            return None if coverage.plan else coverage
        is_special = token >= len(self._pieces) or self._pieces[token] is None
        if is_special and coverage.tokens:
            return None
        after, tokens = super().advance(coverage, token), (*coverage.tokens, token)
        known = [coverage.plan[1:]] if coverage.plan[:1] == (token,) else []
        plan = next(itertools.chain(known, self._plans(after, tokens)), None)
        return None if plan is None else after._replace(tokens=tokens, plan=plan)

    def sure_token(self, coverage: Coverage) -> int | None:
        return coverage.plan[0] if coverage.plan else min(self._ends)
