"""The beams of one row: which continuations live on, and which finished outputs win."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from transformers import GenerationConfig

from hfrecipes.generate.keywords.tracker import Coverage, Tracker

_WIDTH_PER_BEAM = 2.5  # The levels of coverage share the beams, so there are more than in a free search.

# In nats. They decide which beams are kept, and never enter the score of a finished output.
_KEYWORD_COST = 1.5  # What a missing keyword is expected to cost later. Much more, and articles get dropped.
_STOP_COST = 3.0  # What a sentence that ended too early is expected to cost.
_CROWDING = 0.5  # For each better beam with the same keywords.
_MARGIN = 8.0  # A beam this far behind the best is not worth its time.

# A beam lives while this many more tokens, at no cost, would let it win. With none, outputs come out too short.
_GRACE = 3
_SPARE = 4


class Beam(NamedTuple):
    tokens: tuple[int, ...]
    score: float  # The sum of log-probabilities.
    coverage: Coverage
    parent: int  # The place in the batch of the beam that it continues.


class Extension(NamedTuple):
    beam: Beam
    place: int
    token: int
    score: float


class RowBeams:
    """Keeps beams at every level of coverage, so that an output that has paid for a hard keyword is not lost."""

    def __init__(self, tracker: Tracker, place: int, config: GenerationConfig) -> None:
        self.tracker = tracker
        self.beams = [Beam((), 0.0, tracker.start, place)]
        self._wanted = config.num_return_sequences or 1
        self.width = max(int(_WIDTH_PER_BEAM * (config.num_beams or 1)), self._wanted)
        self._length_penalty = 1.0 if config.length_penalty is None else config.length_penalty
        self._stops_early = config.early_stopping is True
        self._horizon = config.max_new_tokens if config.early_stopping == "never" and self._length_penalty > 0 else 0
        self._finished: list[tuple[float, tuple[int, ...]]] = []

    def extend(self, extensions: Iterable[Extension], ends: Collection[int], stops: list[bool], is_last: bool) -> None:
        """Take one step. No beams are left once none can beat the finished outputs."""
        ranked = []
        for beam, place, token, score in extensions:
            tokens = (*beam.tokens, token)
            if is_last or token in ends:
                if self.tracker.allowed(beam.coverage, token):
                    self._finished.append((self._per_token(score, len(tokens)), tokens))
                continue
            coverage = self.tracker.advance(beam.coverage, token)
            is_early = bool(coverage.missing or beam.coverage.plan[1:]) and stops[token]
            promise = score - _KEYWORD_COST * _unwritten(coverage) - _STOP_COST * is_early
            ranked.append((promise, Beam(tokens, score, coverage, place)))
        self._finished.sort(reverse=True)
        ranked.sort(key=lambda entry: (-entry[0], entry[1].tokens))
        if ranked and len(self._finished) >= self._wanted:
            bar = self._finished[self._wanted - 1][0]
            length = max(len(ranked[0][1].tokens) + _GRACE, self._horizon)
            ranked = [entry for entry in ranked if self._per_token(entry[0], length) > bar]
        ranked = self._vetted(ranked) if self.tracker.sure_token(self.tracker.start) is not None else ranked
        is_done = not ranked or (self._stops_early and len(self._finished) >= self.width)
        self.beams = [] if is_done else self._select(ranked)

    def _vetted(self, ranked: list[tuple[float, Beam]]) -> list[tuple[float, Beam]]:
        """Restrictions are slow to check, so only those that could be selected are."""
        before, kept, levels = {beam.tokens: beam.coverage for beam in self.beams}, list[tuple[float, Beam]](), set()
        for promise, beam in ranked:
            level = beam.coverage.missing.bit_count()
            if len(kept) >= self.width + _SPARE and level in levels:
                continue
            if coverage := self.tracker.allowed(before[beam.tokens[:-1]], beam.tokens[-1]):
                kept.append((promise, beam._replace(coverage=coverage)))
                levels.add(level)
        return kept

    def _select(self, ranked: list[tuple[float, Beam]]) -> list[Beam]:
        leaders: dict[int, Beam] = {}
        crowds: Counter[int] = Counter()
        others = []
        for index, (promise, beam) in enumerate(ranked):
            missing = beam.coverage.missing
            if missing.bit_count() not in leaders:
                leaders[missing.bit_count()] = beam
            elif index < self._wanted or promise > ranked[0][0] - _MARGIN:
                others.append((promise - _CROWDING * crowds[missing], beam))
            crowds[missing] += 1
        others.sort(key=lambda entry: -entry[0])
        # With many keywords there are more levels than beams, and the most promising levels get half of them.
        kept = list(leaders.values())
        half = (self.width + 1) // 2
        return [*kept[:half], *(beam for _, beam in others), *kept[half:]][: self.width]

    def _per_token(self, score: float, length: int) -> float:
        return score / length**self._length_penalty

    def best(self) -> list[list[int]]:
        """The wanted number of outputs, best first. They repeat only where the budget allows no others."""
        return [list(self._finished[i % len(self._finished)][1]) for i in range(self._wanted)]


def _unwritten(coverage: Coverage) -> float:
    """The number of missing keywords, less the part of one that is being written."""
    shares = [path.spelling.shares[path.written - 1] for path in coverage.paths if coverage.missing >> path.keyword & 1]
    return coverage.missing.bit_count() - max(shares, default=0.0)
