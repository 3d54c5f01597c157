"""Greedy decoding, sampling and beams by the rules of `generate`. A row that has ended leaves the batch."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import GenerationConfig

from hfrecipes.compute.batch import top_k
from hfrecipes.generate.constraint import Constraint
from hfrecipes.generate.fast.stepper import Stepper

StopCondition = Callable[[list[int]], bool]
"""Sees a row's new tokens after each step, and returns true to end it there."""


def ban_repeats(scores: Tensor, written: Sequence[Sequence[int]], size: int | None) -> None:
    """Bans the tokens that would complete an n-gram for the second time."""
    if size and size <= len(written[0]):
        grams = torch.tensor(written, device=scores.device).unfold(1, size, 1)  # [sequences, n-grams, size]
        rows, places = (grams[:, :, :-1] == grams[:, -1:, 1:]).all(dim=2).nonzero(as_tuple=True)
        scores[rows, grams[rows, places, -1]] = -torch.inf


def one_by_one(
    stepper: Stepper,
    config: GenerationConfig,
    ends: Collection[int],
    stops: Sequence[StopCondition | None] = (),
    constraint: Constraint | None = None,
) -> list[list[int]]:
    """Greedy decoding or sampling."""
    copies = config.num_return_sequences
    outputs: list[list[int]] = [[] for _ in range(len(stepper.logits) * copies)]
    live, places = list(range(len(outputs))), torch.arange(len(outputs)) // copies
    scores = stepper.logits[places]
    states = [constraint.starts[at // copies] for at in live] if constraint else []
    while True:
        ban_repeats(scores, [outputs[at] for at in live], config.no_repeat_ngram_size)
        if constraint:
            scores = constraint.restrict([at // copies for at in live], [states[at] for at in live], scores)
        tokens, going = _sample(scores, config) if config.do_sample else top_k(scores, 1)[1][:, 0], []
        for place, (at, token) in enumerate(zip(live, tokens.tolist(), strict=True)):
            outputs[at].append(token)
            stop = stops[at] if stops else None
            if not (token in ends or (stop and stop(outputs[at])) or len(outputs[at]) == config.max_new_tokens):
                going.append(place)
                if constraint:
                    states[at] = constraint.advance(at // copies, states[at], token)
        if not going:
            return outputs
        scores = stepper.step(places[going], tokens[going])
        live, places = [live[place] for place in going], torch.arange(len(going))


def _sample(scores: Tensor, config: GenerationConfig) -> Tensor:
    if not config.top_k and config.top_p >= 1:
        return (scores / config.temperature).softmax(1).multinomial(1)[:, 0]
    best, tokens = top_k(scores, config.top_k or scores.shape[1])
    shares = (best / config.temperature).softmax(1)
    if config.top_p < 1:
        shares[:, 1:].masked_fill_(shares.cumsum(1)[:, :-1] >= config.top_p, 0)
    return tokens.gather(1, shares.multinomial(1))[:, 0]


@dataclass
class _Row:
    beams: list[list[int]] = field(default_factory=lambda: [[]])
    sums: list[float] = field(default_factory=lambda: [0.0])
    finished: list[tuple[float, list[int]]] = field(default_factory=list)

    def advance(
        self, candidates: list[tuple[float, int, int]], config: GenerationConfig, ends: Collection[int]
    ) -> list[int]:
        """Takes (log-probability, beam, token), the best first. Returns the beams that the new ones continue."""
        width, length, penalty = config.num_beams, len(self.beams[0]) + 1, config.length_penalty
        going = []
        for rank, (total, beam, token) in enumerate(candidates):
            if token not in ends and length < config.max_new_tokens:
                going.append((total, beam, token))
            elif rank < width:
                self.finished.append((total / length**penalty, [*self.beams[beam], token]))
        self.finished = sorted(self.finished, key=lambda each: -each[0])[:width]
        if going and len(self.finished) == width:
            horizon = config.max_new_tokens if config.early_stopping == "never" and penalty > 0 else length
            if config.early_stopping is True or going[0][0] / horizon**penalty <= self.finished[-1][0]:
                going = []
        self.beams = [[*self.beams[beam], token] for _, beam, token in going[:width]]
        self.sums = [total for total, _, _ in going[:width]]
        return [beam for _, beam, _ in going[:width]]


def with_beams(stepper: Stepper, config: GenerationConfig, ends: Collection[int]) -> list[list[int]]:
    rows, logits = [_Row() for _ in stepper.logits], stepper.logits
    live, kept = rows, max(2, 1 + len(ends)) * config.num_beams
    while True:
        scores = logits.log_softmax(1)
        ban_repeats(scores, [beam for row in live for beam in row.beams], config.no_repeat_ngram_size)
        values, tokens = top_k(scores, kept)
        totals = (values + torch.tensor([total for row in live for total in row.sums])[:, None]).view(len(live), -1)
        totals, places = totals.topk(min(kept, totals.shape[1]), dim=1)
        columns = totals, places // values.shape[1], tokens.view(len(live), -1).gather(1, places)
        parents, width = list[int](), len(live[0].beams)
        for at, (row, *own) in enumerate(zip(live, *(each.tolist() for each in columns), strict=True)):
            parents += [at * width + beam for beam in row.advance(list(zip(*own, strict=True)), config, ends)]
        if not (live := [row for row in live if row.beams]):
            wanted = range(config.num_return_sequences)
            return [row.finished[at % len(row.finished)][1] for row in rows for at in wanted]
        logits = stepper.step(torch.tensor(parents), torch.tensor([beam[-1] for row in live for beam in row.beams]))
