"""Bans every token after which the keywords could no longer all be written in time."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from hfrecipes.generate.constraint import MOST_OWED, Vocabulary, bytes_owed
from hfrecipes.generate.keywords.tracker import Coverage, Move, Tracker
from hfrecipes.language.keywords import is_word_character

BANNED_BELOW = -1e30  # `remove_invalid_values` writes the lowest float in place of minus infinity.
# A keyword that another processor has banned comes back this far below the best token. Half-written, it leads.
_BANNED_START_GAP = 8.0
_BANNED_VARIANT_GAP = 2.0
_JOINS = re.compile(r" ?[.,]\d|['’][tT]")
_STOPS = re.compile(r"[.!?。！？][\s\"'”’)]*$")


class TokenKinds:
    """What each token of a vocabulary does to the text before it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.pieces = pieces = vocabulary.pieces
        texts = [(piece or b"").decode(errors="ignore") for piece in pieces]
        self.special = torch.tensor([not piece for piece in pieces])
        self.stops = torch.tensor([_STOPS.search(text) is not None for text in texts])
        self.joins = torch.tensor(
            [bool(text) and (is_word_character(text[0]) or bool(_JOINS.match(text))) for text in texts]
        )
        self._continuations = [token for token, piece in enumerate(pieces) if piece and 0x80 <= piece[0] < 0xC0]
        self._owed = {b"": torch.tensor([bytes_owed(piece or b"") for piece in pieces], dtype=torch.int8)}

    def owed(self, unfinished: bytes) -> torch.Tensor:
        """For each token, the bytes that its last character lacks; more than any can, where the text would break."""
        if unfinished not in self._owed:
            owed = torch.full((len(self.pieces),), MOST_OWED + 1, dtype=torch.int8)
            values = [bytes_owed(unfinished + (self.pieces[token] or b"")) for token in self._continuations]
            owed[self._continuations] = torch.tensor(values, dtype=torch.int8)
            self._owed[unfinished] = owed
        return self._owed[unfinished]


def _alike(unfinished: bytes) -> bytes:
    """One stand-in for all unfinished characters that take the same next bytes, to keep the masks few."""
    if not unfinished or unfinished in (b"\xe0", b"\xed", b"\xf0", b"\xf4"):
        return unfinished
    return (b"\xc2", b"\xe1", b"\xf1")[bytes_owed(unfinished) - 1]


_kinds = lru_cache(maxsize=4)(TokenKinds)


class _Rule(NamedTuple):
    """Which tokens other than moves an output may take."""

    unfinished: bytes
    spare: int  # Tokens to spare, up to the most that finishing a character can take.
    seal: bool  # Even with none to spare, a token that ends the pending word will do.
    may_end: bool
    is_first: bool


class Gate:
    """Applies the ban to a batch of scores."""

    def __init__(self, vocabulary: Vocabulary, budget: int, ends: Collection[int]) -> None:
        self.kinds, self.ends, self._budget = _kinds(vocabulary), ends, budget
        self._start_token = vocabulary.tokenizer.bos_token_id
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
            if rule.spare == MOST_OWED and not rule.unfinished:  # The usual case, with few bans.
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
        spare = max(-1, min(left - tracker.cost(coverage.missing | coverage.pending), MOST_OWED))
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
