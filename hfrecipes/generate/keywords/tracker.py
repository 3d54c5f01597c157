"""Follows one output token by token: which keywords it has, and how many tokens the others still need.

Coverage is read from the decoded text, so a keyword counts however the model spells it. The count of tokens needed
comes from known spellings. While that count fits in the budget, a way to finish exists.

Under restrictions, each state also carries a plan: tokens that finish the output with every keyword and no fault. A
token is allowed only if a plan is found after it, and a plan's own first token always is, so there is no dead end.
"""

import codecs
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, chain
from typing import NamedTuple

from hfrecipes.errors import UserError
from hfrecipes.generate.constraint import Vocabulary
from hfrecipes.language import keywords as language
from hfrecipes.language.keywords import Restrictions, covers, forms, is_literal, is_word_character, occurrences, tidy
from hfrecipes.limits import MAX_KEYWORDS

# What parts a keyword from the word before it. The marks serve vocabularies built from text without spaces.
_SEPARATORS = " ，、；;\n"

# A word's edge depends on up to two characters beyond it, as in 3.5 and won't.
_CONTEXT = 2

Tokens = tuple[int, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Spelling:
    """One form of a keyword, as tokens."""

    tokens: Tokens
    shares: tuple[float, ...]  # How much of the form is written after each token.
    anywhere: bool  # False when it has no separator of its own, and so cannot follow a word.
    plain: bool  # The keyword as it was given, not inflected or capitalised.


@lru_cache(maxsize=4096)
def spellings(vocabulary: Vocabulary, keyword: str, *, exact: bool = False) -> list[Spelling]:
    """The tokenizer's own spellings, which the model has learned, and else any that exists.

    A keyword can be guaranteed only if one of them can go `anywhere`.
    """
    tokenizer, texts = vocabulary.tokenizer, list(forms(keyword, exact=exact))
    plain = texts[0]
    if not is_literal(keyword, exact=exact):
        texts += [text.capitalize() for text in texts if text.capitalize().lower() == text]
    found: dict[Tokens, Spelling] = {}

    def add(tokens: Tokens, anywhere: bool, is_plain: bool) -> None:
        generated = list(accumulate(len(vocabulary.piece(token)) for token in tokens))
        found[tokens] = Spelling(tokens, tuple(length / generated[-1] for length in generated), anywhere, is_plain)

    # Tokenizers differ in whether they add a space to a text, so each form is encoded in three settings.
    settings = [(text, before + text) for text in dict.fromkeys(texts) for before in ("", " ", "\n")]
    encoded = tokenizer([setting for _, setting in settings], add_special_tokens=False)["input_ids"]
    for (text, _), ids in zip(settings, encoded, strict=True):
        for tokens in (tuple(ids[start:]) for start in range(min(3, len(ids)))):
            generated = b"".join(vocabulary.piece(token) or b"\xff" for token in tokens)
            if tokens not in found and generated in (text.encode(), b" " + text.encode()):
                add(tokens, generated.startswith(b" ") or _is_unspaced(text), text == plain)
    if not any(way.anywhere and way.plain for way in found.values()):
        for separator in ["", *_SEPARATORS] if _is_unspaced(plain) else _SEPARATORS:
            if shortest := vocabulary.fewest_tokens(separator + plain):
                add(shortest, anywhere=True, is_plain=True)
                break
    # Decoding can tidy spaces away, so a spelling is trusted only once it has been read back.
    return [found[ids] for ids in found if keyword.isalnum() or covers(tokenizer.decode(ids), keyword, exact=exact)]


def _is_unspaced(text: str) -> bool:
    return text[0].isalnum() and not is_word_character(text[0])


class Prefix(NamedTuple):
    """A spelling that the last tokens have begun."""

    keyword: int
    spelling: Spelling
    generated: int
    sealed: int  # The keywords that were pending when it began: its separator makes them whole words.


class Coverage(NamedTuple):
    """The state of one output. A set of keywords is an integer with one bit for each."""

    missing: int  # Not written yet.
    pending: int = 0  # Written at the very end, where the next token could still turn "cat" into "catalog".
    paths: tuple[Prefix, ...] = ()
    tail: str = ""
    unfinished: bytes = b""  # The first bytes of a character.
    waited: int = 0  # Tokens since the last keyword.
    tokens: Tokens = ()  # These two are kept only under restrictions.
    plan: Tokens = ()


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
        vocabulary: Vocabulary,
        keywords: Sequence[str],
        budget: int,
        exact: bool,
        ends: Collection[int],
        restrictions: Restrictions | None,
    ) -> None:
        if isinstance(keywords, str):
            raise UserError(f"Keywords must be a list for each row, not one string. Write [{keywords!r}].")
        if len(keywords) > MAX_KEYWORDS:
            raise UserError(f"There are {len(keywords):,} keywords, and the limit is {MAX_KEYWORDS}. Ask for fewer.")
        self.keywords = keywords = _essential(keywords, exact)
        self.restrictions = restrictions or Restrictions()
        self._vocabulary, self._budget, self._exact, self._ends = vocabulary, budget, exact, ends
        self._drops_spaces = bool(vocabulary.tokenizer.clean_up_tokenization_spaces)
        self._forms = [(forms(keyword, exact=exact), is_literal(keyword, exact=exact)) for keyword in keywords]
        self._reach = max((len(form) for texts, _ in self._forms for form in texts), default=0) + 3 * _CONTEXT
        self._lengths: list[int] = []
        self._starts: dict[int, list[tuple[int, Spelling]]] = {}
        for index, keyword in enumerate(keywords):
            usable = [way for way in spellings(vocabulary, keyword, exact=exact) if set(way.tokens).isdisjoint(ends)]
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
        if self.restrictions:
            self._ways = [self._shortest_allowed(at, keyword) for at, keyword in enumerate(keywords)]
            self._numbers = language.numbers_in(self.restrictions.numbers_of or "")
            self._filler = self._single_word() if self.restrictions.words else None
            self.start = self.start._replace(plan=self._first_plan())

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
                token=spelling.tokens[generated],
                keyword=keyword,
                share=spelling.shares[generated] if coverage.missing >> keyword & 1 else 0.0,
                needs=len(spelling.tokens) - generated - 1 + self.cost(wanted & ~sealed & ~(1 << keyword)),
                begun=spelling.shares[generated - 1],
                plain=spelling.plain,
            )
            for keyword, spelling, generated, sealed in coverage.paths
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

    def advance(self, coverage: Coverage, token: int) -> Coverage:
        """The state after one more token."""
        data = coverage.unfinished + self._vocabulary.piece(token)
        added, used = codecs.utf_8_decode(data, "replace", False)
        text = tidy(coverage.tail + added)
        if self._drops_spaces:
            text = text.replace(" .", ".").replace(" ,", ",")
        missing, pending = self._read(text, coverage.missing | coverage.pending, len(coverage.tail) >= self._reach)

        paths = [
            Prefix(keyword, spelling, generated + 1, sealed)
            for keyword, spelling, generated, sealed in coverage.paths
            if spelling.tokens[generated] == token and generated + 1 < len(spelling.tokens)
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

    def allowed(self, coverage: Coverage, token: int) -> Coverage | None:
        """The state after a token that the gate let through, or None if a restriction rules it out."""
        if not self.restrictions:
            return self.advance(coverage, token)
        if token in self._ends:
            return None if coverage.plan else coverage
        if coverage.tokens and not self._vocabulary.piece(token):
            return None
        after, tokens = self.advance(coverage, token), (*coverage.tokens, token)
        plan = coverage.plan[1:] if coverage.plan[:1] == (token,) else self._plan(after, tokens)
        return None if plan is None else after._replace(tokens=tokens, plan=plan)

    def sure_token(self, coverage: Coverage) -> int:
        """One that the restrictions allow."""
        return coverage.plan[0] if coverage.plan else min(self._ends)

    def is_met(self, text: str) -> bool:
        if "\ufffd" in text or self.restrictions.faults(text):
            return False
        return all(covers(text, keyword, exact=self._exact) for keyword in self.keywords)

    def _text(self, tokens: Tokens) -> str:
        decode = self._vocabulary.tokenizer.decode
        return str(decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _shortest_allowed(self, at: int, keyword: str) -> Tokens:
        ways = [way for starts in self._starts.values() for index, way in starts if index == at and way.anywhere]
        for way in sorted(ways, key=lambda way: (len(way.tokens), not way.plain)):
            banned = self.restrictions.banned_in(self._text(way.tokens))
            if not banned:
                return way.tokens
        raise UserError(f"The keyword {keyword!r} cannot be written without {banned[0]!r}, which is to be avoided.")

    def _single_word(self) -> int | None:
        """A token that adds one allowed word wherever it goes."""
        for token, piece in enumerate(self._vocabulary.pieces):
            text = (piece or b"").decode(errors="replace")
            is_word = text.strip().isalpha() and language.count_words(f"x{text}{text}") == (3, 3)
            if is_word and token not in self._ends and not self.restrictions.banned_in(text * 3):
                return token
        return None

    def _first_plan(self) -> Tokens:
        plan = self._plan(self.start, ())
        if plan is not None:
            return plan
        tokens, (fewest, most) = tuple(chain(*self._ways)), self.restrictions.length
        words = language.count_words(self._text(tokens))[1]
        if words > most:
            raise UserError(f"The keywords alone are {words} words, and the most allowed is {most}. Allow more.")
        needed = len(tokens) + max(0, fewest - words) + 1
        if needed > self._budget:
            raise UserError(
                f"The request needs {needed} tokens, but max_new_tokens is {self._budget}. Raise it, or ask for less."
            )
        raise UserError("The keywords cannot stand together without a phrase that is to be avoided. Avoid less.")

    def _plan(self, coverage: Coverage, tokens: Tokens) -> Tokens | None:
        begun = [(path.spelling.tokens[path.generated :], path.keyword) for path in coverage.paths]
        for opening, keyword in chain(begun, [((), -1)], self._number_endings(coverage.tail)):
            missing = [way for at, way in enumerate(self._ways) if coverage.missing >> at & 1 and at != keyword]
            for order in (missing, missing[::-1]) if len(missing) > 1 else (missing,):
                plan = opening + tuple(chain(*order))
                text = self._text(tokens + plan)
                lacking = self.restrictions.length[0] - language.count_words(text)[0]
                if lacking > 0 and self._filler is not None:
                    plan += (self._filler,) * lacking
                    text = self._text(tokens + plan)
                if len(tokens + plan) < self._budget and self.is_met(text):  # The end token takes the last place.
                    return plan
        return None

    def _number_endings(self, tail: str) -> Iterator[tuple[Tokens, int]]:
        """The rest of each allowed number that the text may be in the middle of."""
        for number in self._numbers:
            for cut in (cut for cut in range(1, len(number)) if tail.endswith(number[:cut])):
                ways = spellings(self._vocabulary, number[cut:], exact=True)
                yield from ((way.tokens, -1) for way in ways if not way.anywhere)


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
