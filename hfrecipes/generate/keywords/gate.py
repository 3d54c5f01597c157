"""Bans every token after which the keywords could no longer all be written in time, or a restriction be kept."""

import codecs
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from transformers import PreTrainedTokenizerBase

from hfrecipes.errors import UserError
from hfrecipes.generate.constraint import token_bytes
from hfrecipes.generate.keywords.tracker import Coverage, Move, Tracker, spellings
from hfrecipes.language.keywords import Restrictions, count_words, covers, is_word_character, numbers_in

_MOST_OWED = 3  # Bytes that an unfinished character can lack.
_NEVER = _MOST_OWED + 1
BANNED_BELOW = -1e30  # `remove_invalid_values` writes the lowest float in place of minus infinity.
# A keyword that another processor has banned comes back this far below the best token. Half-written, it leads.
_BANNED_START_GAP = 8.0
_BANNED_VARIANT_GAP = 2.0
_JOINS = re.compile(r" ?[.,]\d|['’][tT]")
_STOPS = re.compile(r"[.!?。！？][\s\"'”’)]*$")

Tokens = tuple[int, ...]


class TokenKinds:
    """What each token of a vocabulary does to the text before it."""

    def __init__(self, pieces: list[bytes | None]) -> None:
        self.pieces = pieces
        texts = [(piece or b"").decode(errors="ignore") for piece in pieces]
        self.special = torch.tensor([not piece for piece in pieces])
        self.stops = torch.tensor([_STOPS.search(text) is not None for text in texts])
        self.joins = torch.tensor(
            [bool(text) and (is_word_character(text[0]) or bool(_JOINS.match(text))) for text in texts]
        )
        self._continuations = [token for token, piece in enumerate(pieces) if piece and 0x80 <= piece[0] < 0xC0]
        self._owed = {b"": torch.tensor([_owed(piece or b"") for piece in pieces], dtype=torch.int8)}

    def owed(self, unfinished: bytes) -> torch.Tensor:
        """For each token, the bytes that its last character lacks; more than any can, where the text would break."""
        if unfinished not in self._owed:
            owed = torch.full((len(self.pieces),), _NEVER, dtype=torch.int8)
            values = [_owed(unfinished + (self.pieces[token] or b"")) for token in self._continuations]
            owed[self._continuations] = torch.tensor(values, dtype=torch.int8)
            self._owed[unfinished] = owed
        return self._owed[unfinished]


def _owed(data: bytes) -> int:
    try:
        rest = data[codecs.utf_8_decode(data, "strict", False)[1] :]
    except UnicodeDecodeError:
        return _NEVER
    if rest[:1] == b"\xed" and rest[1:] >= b"\xa0":  # Python reports a surrogate only once it is complete.
        return _NEVER
    return (2 if rest[0] < 0xE0 else 3 if rest[0] < 0xF0 else 4) - len(rest) if rest else 0


def _alike(unfinished: bytes) -> bytes:
    """One stand-in for all unfinished characters that take the same next bytes, to keep the masks few."""
    if not unfinished or unfinished in (b"\xe0", b"\xed", b"\xf0", b"\xf4"):
        return unfinished
    return (b"\xc2", b"\xe1", b"\xf1")[_owed(unfinished) - 1]


_kinds: WeakKeyDictionary[PreTrainedTokenizerBase, TokenKinds] = WeakKeyDictionary()


class _Rule(NamedTuple):
    """Which tokens other than moves an output may take."""

    unfinished: bytes
    spare: int  # Tokens to spare, up to the most that finishing a character can take.
    seal: bool  # Even with none to spare, a token that ends the pending word will do.
    may_end: bool
    is_first: bool


class Gate:
    """Applies the ban to a batch of scores."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, budget: int, eos_token_id: int | Sequence[int] | None
    ) -> None:
        pieces = token_bytes(tokenizer)
        if tokenizer not in _kinds or _kinds[tokenizer].pieces is not pieces:
            _kinds[tokenizer] = TokenKinds(pieces)
        self.kinds = _kinds[tokenizer]
        self.ends = end_tokens(tokenizer, eos_token_id)
        self._budget = budget
        self._start_token = tokenizer.bos_token_id
        self._bans: dict[tuple[_Rule, int, torch.device], torch.Tensor] = {}

    def apply(
        self, scores: torch.Tensor, outputs: Sequence[tuple[Tracker, Coverage]], step: int
    ) -> list[list[tuple[Move, float]]]:
        """Ban tokens in `scores` [outputs, head width] in place, and return each output's open moves with their scores.

        Every output is left at least one token with a finite score, whatever earlier processors have banned.
        """
        left = self._budget - step - 1
        moves = [[move for move in tracker.moves(coverage) if move.needs <= left] for tracker, coverage in outputs]
        rows = [row for row, found in enumerate(moves) for _ in found]
        tokens = [move.token for found in moves for move in found]
        places = tuple(torch.tensor([rows, tokens], dtype=torch.long, device=scores.device))
        values = iter(scores[places].tolist())
        rules = [self._rule(tracker, coverage, left, step) for tracker, coverage in outputs]
        forced = self._forced_starts(scores, rules) if step == 0 else {}

        groups = defaultdict(list)
        for row, rule in enumerate(rules):
            groups[rule].append(row)
        for rule, members in groups.items():
            banned = self._banned(rule, scores)
            if rule.spare == _MOST_OWED and not rule.unfinished:  # The usual case, with few bans.
                scores[torch.tensor(members, device=scores.device)[:, None], banned.nonzero()[:, 0]] = -torch.inf
            else:
                for row in members:  # Indexing several rows at once would copy them twice.
                    scores[row].masked_fill_(banned, -torch.inf)

        scored = []
        for row, (found, best) in enumerate(zip(moves, scores.amax(dim=1).tolist(), strict=True)):
            own = [(move, next(values)) for move in found]
            if row in forced:
                scores[row, forced[row]] = 0.0
                scored.append([(move, -torch.inf) for move in found])
                continue
            best = max([best, *(value for _, value in own)])
            if not best > BANNED_BELOW:
                best = 0.0
                scores[row] = torch.where(self._banned(rules[row], scores), -torch.inf, -2 * _BANNED_START_GAP)
            scored.append(_unban(own, best))
        scores[places] = scores.new_tensor([value for own in scored for _, value in own])
        return [[(move, value) for move, value in own if value > BANNED_BELOW] for own in scored]

    def _rule(self, tracker: Tracker, coverage: Coverage, left: int, step: int) -> _Rule:
        spare = max(-1, min(left - tracker.cost(coverage.missing | coverage.pending), _MOST_OWED))
        settled = not coverage.unfinished
        seal = spare < 0 and settled and left >= tracker.cost(coverage.missing)
        return _Rule(_alike(coverage.unfinished), spare, seal, settled and not coverage.missing, step == 0)

    def _banned(self, rule: _Rule, scores: torch.Tensor) -> torch.Tensor:
        key = (rule, scores.shape[1], scores.device)
        if key not in self._bans:
            owed = self.kinds.owed(rule.unfinished)
            allowed = (owed == 0) & ~self.kinds.joins if rule.seal else owed <= rule.spare
            # The model may stop at a special token that we were not told of, so all wait until it may.
            if rule.seal or not rule.may_end:
                allowed &= ~self.kinds.special
            if rule.is_first and rule.spare >= 0 and self._start_token is not None:
                allowed[self._start_token] = True
            allowed = fit(allowed, scores)
            allowed[[end for end in self.ends if end < len(allowed)]] = rule.may_end
            self._bans[key] = ~allowed
        return self._bans[key]

    def _forced_starts(self, scores: torch.Tensor, rules: Sequence[_Rule]) -> dict[int, int]:
        """The rows whose first token is forced to a special one, such as a language code, and can afford it."""
        top = scores.topk(2, dim=1)
        firsts, runners_up = top.indices[:, 0].tolist(), top.values[:, 1].tolist()
        special = fit(self.kinds.special, scores).tolist()
        return {
            row: token
            for row, (token, runner_up) in enumerate(zip(firsts, runners_up, strict=True))
            if runner_up < BANNED_BELOW and rules[row].spare >= 0 and special[token] and token not in self.ends
        }


def _unban(moves: list[tuple[Move, float]], best: float) -> list[tuple[Move, float]]:
    """Give scores back to a keyword's moves where every one is banned. A token has the same score in each move."""
    if all(value > BANNED_BELOW for _, value in moves):
        return moves
    possible = {(move.keyword, move.continues) for move, value in moves if value > BANNED_BELOW}
    restored: dict[int, float] = {}
    for move, _ in moves:
        if move.share and (move.keyword, move.continues) not in possible:
            gap = (0 if move.continues else _BANNED_START_GAP) + (0 if move.plain else _BANNED_VARIANT_GAP)
            restored[move.token] = max(best - gap, restored.get(move.token, -torch.inf))
    return [(move, restored.get(move.token, value)) for move, value in moves]


def fit(flags: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """Pad or cut one flag for each token to the width of the head, on its device."""
    return torch.nn.functional.pad(flags, (0, scores.shape[1] - len(flags))).to(scores.device)


def end_tokens(tokenizer: PreTrainedTokenizerBase, eos_token_id: int | Sequence[int] | None) -> frozenset[int]:
    """The given end tokens, or else the tokenizer's."""
    ids = tokenizer.eos_token_id if eos_token_id is None else eos_token_id
    return frozenset(() if ids is None else torch.as_tensor(ids).flatten().tolist())


# Keeps an output within its restrictions too.
# Each state carries a plan: tokens that finish the output with every keyword and no fault. A token is allowed only if a
# plan is found after it, and a plan's own first token always is, so there is no dead end.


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
