"""Follows one output token by token: which keywords it has, and how many tokens the others still need.

Coverage is read from the decoded text, so a keyword counts however the model spells it. The count of tokens needed
comes from known spellings. While that count fits in the budget, a way to finish exists.
"""

import codecs
from collections.abc import Collection, Sequence
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from hfrecipes.errors import UserError
from hfrecipes.generate.keywords.spelling import Spelling, spellings
from hfrecipes.generate.vocabulary import token_bytes
from hfrecipes.language.keywords import covers, forms, is_literal, is_word_character, occurrences, tidy
from hfrecipes.limits import MAX_KEYWORDS

# A word's edge depends on up to two characters beyond it, as in 3.5 and won't.
_CONTEXT = 2


class Prefix(NamedTuple):
    """A spelling that the last tokens have begun."""

    keyword: int
    spelling: Spelling
    written: int
    sealed: int  # The keywords that were pending when it began: its separator makes them whole words.


class Coverage(NamedTuple):
    """The state of one output. A set of keywords is an integer with one bit for each."""

    missing: int  # Not written yet.
    pending: int = 0  # Written at the very end, where the next token could still turn "cat" into "catalog".
    paths: tuple[Prefix, ...] = ()
    tail: str = ""
    unfinished: bytes = b""  # The first bytes of a character.
    waited: int = 0  # Tokens since the last keyword.
    tokens: tuple[int, ...] = ()  # These two are kept only under restrictions.
    plan: tuple[int, ...] = ()


class Move(NamedTuple):
    """A token that begins or continues a spelling."""

    token: int
    keyword: int
    share: float  # How much of a missing keyword it leaves written.
    needs: int  # Tokens after this one that are enough to cover everything.
    begun: float  # How much of the spelling was written before it.
    plain: bool

    @property
    def continues(self) -> bool:
        return self.begun > 0


class Tracker:
    """The keywords of one row. Raises UserError when they cannot be guaranteed."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        keywords: Sequence[str],
        budget: int,
        exact: bool,
        ends: Collection[int],
    ) -> None:
        if isinstance(keywords, str):
            raise UserError(f"Keywords must be a list for each row, not one string. Write [{keywords!r}].")
        if len(keywords) > MAX_KEYWORDS:
            raise UserError(f"There are {len(keywords):,} keywords, and the limit is {MAX_KEYWORDS}. Ask for fewer.")
        self.keywords = keywords = _essential(keywords, exact)
        self._pieces = token_bytes(tokenizer)
        self._drops_spaces = bool(tokenizer.clean_up_tokenization_spaces)
        self._forms = [(forms(keyword, exact=exact), is_literal(keyword, exact=exact)) for keyword in keywords]
        self._reach = max((len(form) for texts, _ in self._forms for form in texts), default=0) + 3 * _CONTEXT
        self._lengths: list[int] = []
        self._starts: dict[int, list[tuple[int, Spelling]]] = {}
        for index, keyword in enumerate(keywords):
            usable = [way for way in spellings(tokenizer, keyword, exact=exact) if set(way.tokens).isdisjoint(ends)]
            if not any(way.anywhere for way in usable):
                raise UserError(
                    f"The model's vocabulary cannot write the keyword {keyword!r}. "
                    "Change the keyword, or use a model whose tokenizer has its characters."
                )
            self._lengths.append(min(len(way.tokens) for way in usable if way.anywhere))
            for way in usable:
                self._starts.setdefault(way.tokens[0], []).append((index, way))
        self._costs: dict[int, int] = {}
        self._openings: dict[tuple[int, bool], list[Move]] = {}
        self.start = Coverage(missing=(1 << len(keywords)) - 1)
        needed = min((move.needs + 1 for move in self.moves(self.start)), default=1)
        if needed > budget:
            raise UserError(
                f"The keywords need {needed} tokens, but max_new_tokens is {budget}. Raise it, or ask for fewer."
            )

    def cost(self, keywords: int) -> int:
        """The tokens that are enough to write these keywords, whatever came before."""
        if keywords not in self._costs:
            self._costs[keywords] = sum(length for i, length in enumerate(self._lengths) if keywords >> i & 1)
        return self._costs[keywords]

    def moves(self, coverage: Coverage) -> list[Move]:
        """The tokens that work towards a keyword from here."""
        wanted = coverage.missing | coverage.pending
        moves = [
            Move(
                token=spelling.tokens[written],
                keyword=keyword,
                share=spelling.shares[written] if coverage.missing >> keyword & 1 else 0.0,
                needs=len(spelling.tokens) - written - 1 + self.cost(wanted & ~sealed & ~(1 << keyword)),
                begun=spelling.shares[written - 1],
                plain=spelling.plain,
            )
            for keyword, spelling, written, sealed in coverage.paths
        ]
        return moves if coverage.unfinished else moves + self._opening_moves(coverage.missing, _at_edge(coverage.tail))

    def _opening_moves(self, missing: int, at_edge: bool) -> list[Move]:
        if (missing, at_edge) not in self._openings:
            moves: dict[tuple[int, int], Move] = {}
            for token, starts in self._starts.items():
                for keyword, way in sorted(starts, key=lambda start: (len(start[1].tokens), not start[1].plain)):
                    if missing >> keyword & 1 and (way.anywhere or at_edge):
                        needs = len(way.tokens) - 1 + self.cost(missing & ~(1 << keyword))
                        moves.setdefault((token, keyword), Move(token, keyword, way.shares[0], needs, 0.0, way.plain))
            self._openings[missing, at_edge] = list(moves.values())
        return self._openings[missing, at_edge]

    def allowed(self, coverage: Coverage, token: int) -> Coverage | None:
        """The state after a token that the gate let through, or None if something else rules it out."""
        return self.advance(coverage, token)

    def sure_token(self, coverage: Coverage) -> int | None:
        """One that is allowed, where tokens that the gate lets through may not be."""
        return None

    def advance(self, coverage: Coverage, token: int) -> Coverage:
        """The state after one more token."""
        data = coverage.unfinished + ((self._pieces[token] if token < len(self._pieces) else None) or b"")
        added, used = codecs.utf_8_decode(data, "replace", False)
        text = tidy(coverage.tail + added)
        if self._drops_spaces:
            text = text.replace(" .", ".").replace(" ,", ",")
        missing, pending = self._read(text, coverage.missing | coverage.pending, len(coverage.tail) >= self._reach)

        paths = [
            Prefix(keyword, spelling, written + 1, sealed)
            for keyword, spelling, written, sealed in coverage.paths
            if spelling.tokens[written] == token and written + 1 < len(spelling.tokens)
        ]
        if not coverage.unfinished:
            paths += [
                Prefix(keyword, way, 1, coverage.pending)
                for keyword, way in self._starts.get(token, ())
                if len(way.tokens) > 1 and coverage.missing >> keyword & 1 and (way.anywhere or _at_edge(coverage.tail))
            ]
        waited = 0 if coverage.missing & ~missing else coverage.waited + 1
        return Coverage(missing, pending, tuple(paths), text[-self._reach :], data[used:], waited)

    def _read(self, text: str, wanted: int, is_cut: bool) -> tuple[int, int]:
        """Sort the wanted keywords into the missing, the pending and, by leaving them out, the covered."""
        lower = text.lower()
        missing = pending = 0
        for index, (texts, literal) in enumerate(self._forms):
            if wanted >> index & 1:
                seen = text if literal else lower
                ends = [end for _, end in occurrences(seen, texts, _CONTEXT if is_cut else 0)]
                if not ends:
                    missing |= 1 << index
                elif all(_may_grow(seen[end - 1], seen[end:]) for end in ends):
                    pending |= 1 << index
        return missing, pending


def _may_grow(last: str, after: str) -> bool:
    """Whether more text could make a word with this last character part of a longer one."""
    if not after:
        return is_word_character(last)
    return (last.isdigit() and after in (".", ",", " ")) or (last in "nN" and after == "'")


def _at_edge(tail: str) -> bool:
    """Whether any word can begin here with no separator."""
    return not tail or not (is_word_character(tail[-1]) or tail[-1] in ".,'")


def _essential(keywords: Sequence[str], exact: bool) -> list[str]:
    """Leave out blanks, repeats, and a keyword that comes with another, as "steel" does with "stainless steel"."""
    kept: list[str] = []
    for keyword in sorted(filter(None, map(str.strip, keywords)), key=lambda keyword: (-len(keyword), keyword)):
        # A keyword that may be written in any case promises nothing about one that may not.
        hosts = [host for host in kept if is_literal(host, exact=exact) or not is_literal(keyword, exact=exact)]
        if not any(all(covers(form, keyword, exact=exact) for form in forms(host, exact=exact)) for host in hosts):
            kept.append(keyword)
    return kept
