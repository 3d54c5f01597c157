"""Follows one output token by token: which keywords it has, and how many tokens the others still need.

Coverage is read from the decoded text, so a keyword counts however the model spells it. The count of tokens needed
comes from known spellings. While that count fits in the budget, a way to finish exists.
"""

import codecs
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple
from weakref import WeakKeyDictionary

from transformers import PreTrainedTokenizerBase

from hfrecipes.errors import UserError
from hfrecipes.generate.constraint import token_bytes
from hfrecipes.language.keywords import covers, forms, is_literal, is_word_character, occurrences, tidy
from hfrecipes.limits import MAX_KEYWORDS

# What parts a keyword from the word before it. The marks serve vocabularies built from text without spaces.
_SEPARATORS = " ，、；;\n"
_REMEMBERED_KEYWORDS = 4096

# A word's edge depends on up to two characters beyond it, as in 3.5 and won't.
_CONTEXT = 2


@dataclass(frozen=True, eq=False, slots=True)
class Spelling:
    """One form of a keyword, as tokens."""

    tokens: tuple[int, ...]
    shares: tuple[float, ...]  # How much of the form is written after each token.
    anywhere: bool  # False when it has no separator of its own, and so cannot follow a word.
    plain: bool  # The keyword as it was given, not inflected or capitalised.


class Speller:
    """Spells keywords in one vocabulary, and remembers the recent ones."""

    def __init__(self, pieces: list[bytes | None]) -> None:
        self.pieces = pieces
        self._ids = {piece: token for token, piece in enumerate(pieces) if piece}
        self._spelled: dict[tuple[str, bool], list[Spelling]] = {}

    def spell(self, tokenizer: PreTrainedTokenizerBase, keyword: str, exact: bool) -> list[Spelling]:
        if (keyword, exact) not in self._spelled:
            if len(self._spelled) >= _REMEMBERED_KEYWORDS:
                self._spelled.clear()
            # Decoding can tidy spaces away, so a spelling is trusted only once it has been read back.
            self._spelled[keyword, exact] = [
                spelling
                for spelling in self._candidates(tokenizer, keyword, exact)
                if keyword.isalnum() or covers(tokenizer.decode(list(spelling.tokens)), keyword, exact=exact)
            ]
        return self._spelled[keyword, exact]

    def _candidates(self, tokenizer: PreTrainedTokenizerBase, keyword: str, exact: bool) -> list[Spelling]:
        """The tokenizer's own spellings, which are the ones that the model has learned, and else any that exists."""
        texts = list(forms(keyword, exact=exact))
        plain = texts[0]
        if not is_literal(keyword, exact=exact):
            texts += [text.capitalize() for text in texts if text.capitalize().lower() == text]
        # Tokenizers differ in whether they add a space to a text, so each form is encoded in three settings.
        settings = [(text, before + text) for text in dict.fromkeys(texts) for before in ("", " ", "\n")]
        encoded = tokenizer([setting for _, setting in settings], add_special_tokens=False)["input_ids"]
        found: dict[tuple[int, ...], Spelling] = {}
        for (text, _), ids in zip(settings, encoded, strict=True):
            for start in range(min(3, len(ids))):
                tokens = tuple(ids[start:])
                written = b"".join(self.pieces[token] or b"\xff" for token in tokens)
                if tokens not in found and written in (text.encode(), b" " + text.encode()):
                    anywhere = written.startswith(b" ") or _is_unspaced(text)
                    found[tokens] = self._spelling(tokens, anywhere, text == plain)
        if not any(spelling.anywhere and spelling.plain for spelling in found.values()):
            separators = ["", *_SEPARATORS] if _is_unspaced(plain) else _SEPARATORS
            cuts = (self._fewest_tokens((separator + plain).encode()) for separator in separators)
            if tokens := next(filter(None, cuts), ()):
                found[tokens] = self._spelling(tokens, anywhere=True, plain=True)
        return list(found.values())

    def _spelling(self, tokens: tuple[int, ...], anywhere: bool, plain: bool) -> Spelling:
        written = list(accumulate(len(self.pieces[token] or b"") for token in tokens))
        return Spelling(tokens, tuple(length / written[-1] for length in written), anywhere, plain)

    def _fewest_tokens(self, text: bytes) -> tuple[int, ...]:
        best: dict[int, tuple[int, ...]] = {0: ()}
        for end in range(1, len(text) + 1):
            ways = [(*tokens, self._ids[text[at:end]]) for at, tokens in best.items() if text[at:end] in self._ids]
            if ways:
                best[end] = min(ways, key=len)
        return best.get(len(text), ())


def _is_unspaced(text: str) -> bool:
    return text[0].isalnum() and not is_word_character(text[0])


_spellers: WeakKeyDictionary[PreTrainedTokenizerBase, Speller] = WeakKeyDictionary()


def spellings(tokenizer: PreTrainedTokenizerBase, keyword: str, *, exact: bool = False) -> list[Spelling]:
    """The ways to write a keyword. It can be guaranteed only if one of them can go `anywhere`."""
    pieces = token_bytes(tokenizer)
    if tokenizer not in _spellers or _spellers[tokenizer].pieces is not pieces:
        _spellers[tokenizer] = Speller(pieces)
    return _spellers[tokenizer].spell(tokenizer, keyword, exact)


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
