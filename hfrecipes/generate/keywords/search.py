"""The default search for keywords: beams at every level of coverage, ranked by the model's own likelihood."""

import copy
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, PreTrainedTokenizerBase

from hfrecipes.compute.batch import top_k
from hfrecipes.errors import UserError
from hfrecipes.generate.constraint import end_tokens
from hfrecipes.generate.engine import decode, unpadded
from hfrecipes.generate.fast.loops import ban_repeats
from hfrecipes.generate.fast.stepper import LibraryStepper, Stepper, completed, open_stepper
from hfrecipes.generate.keywords.gate import BANNED_BELOW, fit
from hfrecipes.generate.keywords.processor import LAST_RESORT, KeywordProcessor
from hfrecipes.generate.keywords.tracker import Coverage, Move, Tokens, Tracker
from hfrecipes.language.keywords import Restrictions
from hfrecipes.modeling import compat

_WIDTH_PER_BEAM = 2.5  # The levels of coverage share the beams, so there are more than in a free search.

# In nats. They decide which beams are kept, and never enter the score of a finished output.
_KEYWORD_COST = 1.5  # What a missing keyword is expected to cost later. Much more, and articles get dropped.
_STOP_COST = 3.0  # What a sentence that ended too early is expected to cost.
_CROWDING = 0.5  # For each better beam with the same keywords.
_MARGIN = 8.0  # A beam this far behind the best is not worth its time.

# A beam lives while this many more tokens, at no cost, would let it win. With none, outputs come out too short.
_GRACE = 3
_SPARE = 4

TAKING_TOKENS_BACK = ("prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp", "token_healing")
_OF_THE_SEARCH = ("num_beams", "num_return_sequences", "length_penalty", "early_stopping")
_AGAINST_REPEATS = ("repetition_penalty", "no_repeat_ngram_size")
# Fields that need the loop of `generate`, each with the value at which it does nothing.
_LEFT_TO_GENERATE = {
    "do_sample": False,
    "use_cache": True,
    "stop_strings": None,
    "max_time": None,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "watermarking_config": None,
    "cache_implementation": "dynamic",
    "prefill_chunk_size": None,
    "penalty_alpha": 0,
    "dola_layers": None,
    "num_beam_groups": 1,
}


class Beam(NamedTuple):
    tokens: Tokens
    score: float  # The sum of log-probabilities.
    coverage: Coverage
    parent: int  # The place in the batch of the beam that it continues.


class RowBeams:
    """Keeps beams at every level of coverage, so that an output that has paid for a hard keyword is not lost."""

    def __init__(self, tracker: Tracker, place: int, config: GenerationConfig) -> None:
        self.tracker, self._config, self._wanted = tracker, config, config.num_return_sequences
        self.beams = [Beam((), 0.0, tracker.start, place)]
        self.width = max(int(_WIDTH_PER_BEAM * config.num_beams), self._wanted)
        self._horizon = config.max_new_tokens if config.early_stopping == "never" and config.length_penalty > 0 else 0
        self._finished: list[tuple[float, Tokens]] = []

    def extend(self, first: int, choices: Sequence[Mapping[int, float]], stops: list[bool]) -> None:
        """`choices` has each beam's next tokens with their scores, and its own beams are those from `first` on.

        No beams are left once none can beat the finished outputs.
        """
        ranked = []
        for place, beam in enumerate(self.beams, first):
            for token, value in choices[place].items():
                tokens, score = (*beam.tokens, token), beam.score + value
                if len(tokens) < self._config.max_new_tokens and token not in self._config.eos_token_id:
                    coverage = self.tracker.advance(beam.coverage, token)
                    is_early = bool(coverage.missing or beam.coverage.plan[1:]) and stops[token]
                    promise = score - _KEYWORD_COST * _unwritten(coverage) - _STOP_COST * is_early
                    ranked.append((promise, Beam(tokens, score, coverage, place)))
                elif self.tracker.allowed(beam.coverage, token):
                    self._finished.append((self._per_token(score, len(tokens)), tokens))
        self._finished.sort(reverse=True)
        ranked.sort(key=lambda entry: (-entry[0], entry[1].tokens))
        if ranked and len(self._finished) >= self._wanted:
            bar = self._finished[self._wanted - 1][0]
            length = max(len(ranked[0][1].tokens) + _GRACE, self._horizon)
            ranked = [entry for entry in ranked if self._per_token(entry[0], length) > bar]
        ranked = self._vetted(ranked) if self.tracker.restrictions else ranked
        is_done = not ranked or (self._config.early_stopping is True and len(self._finished) >= self.width)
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
        return score / length**self._config.length_penalty

    def best(self) -> list[list[int]]:
        """The wanted number of outputs, best first. They repeat only where the budget allows no others."""
        return [list(self._finished[i % len(self._finished)][1]) for i in range(self._wanted)]


def _unwritten(coverage: Coverage) -> float:
    """The number of missing keywords, less the part of one that is being written."""
    shares = [
        path.spelling.shares[path.generated - 1] for path in coverage.paths if coverage.missing >> path.keyword & 1
    ]
    return coverage.missing.bit_count() - max(shares, default=0.0)


@torch.no_grad()
def search(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    inputs: Mapping[str, Tensor],
    keywords: Sequence[Sequence[str]],
    config: GenerationConfig,
    *,
    exact: bool = False,
    usual_tokens: int | None = None,
    restrictions: Sequence[Restrictions] = (),
) -> list[list[int]]:
    """New tokens that cover each row's keywords: `num_return_sequences` lists for each row, in row order.

    `inputs` has `input_ids` and `attention_mask`, padded on the left for a causal model. A list holds the end token
    if one was written. Fields that `config` leaves unset come from the model's own generation config.
    """
    config = completed(config, model.generation_config)
    for name in TAKING_TOKENS_BACK:
        if getattr(config, name, None):
            raise UserError(f"Keywords cannot be guaranteed with {name}, which takes tokens back. Leave it unset.")
    config.max_length, config.eos_token_id = None, end_tokens(tokenizer, config.eos_token_id)
    processor = KeywordProcessor(
        tokenizer,
        keywords,
        config.max_new_tokens,
        exact=exact,
        eos_token_id=config.eos_token_id,
        usual_tokens=usual_tokens,
        restrictions=restrictions,
    )
    needs_generate = any(getattr(config, name, None) not in (None, idle) for name, idle in _LEFT_TO_GENERATE.items())
    if needs_generate or not compat.takes_dynamic_cache(model):
        outputs = decode(model, tokenizer, inputs, config, processor)
        if config.do_sample and config.num_beams > 1:
            # Sampled beams that find too few outputs fill up with dead ones. The row's best takes their place.
            for index, text in enumerate(tokenizer.batch_decode(outputs, skip_special_tokens=True)):
                row, rank = divmod(index, config.num_return_sequences)
                if not processor.trackers[row].is_met(text):
                    outputs[index] = outputs[index - rank]
        return outputs

    def in_generate(
        model: PreTrainedModel,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: object,
        generation_config: GenerationConfig,
        **model_kwargs: Any,
    ) -> list[list[int]]:
        """`generate` has run the encoder, and built the cache and the other processors."""
        stepper = LibraryStepper(model, input_ids, model_kwargs)
        return _with_beams(stepper, processor, config, lambda scores: logits_processor(stepper.input_ids, scores))

    single = copy.deepcopy(config)
    single.update(**{name: compat.generation_defaults()[name] for name in _OF_THE_SEARCH + _AGAINST_REPEATS})
    if stepper := open_stepper(model, unpadded(inputs), single):
        return _with_beams(stepper, processor, config, lambda scores: scores)
    return model.generate(**inputs, generation_config=single, custom_generate=in_generate)


def _with_beams(
    stepper: Stepper, processor: KeywordProcessor, config: GenerationConfig, process: Callable[[Tensor], Tensor]
) -> list[list[int]]:
    """Runs the model on the live beams of all rows. A finished row leaves the batch, and costs nothing more."""
    rows = [RowBeams(tracker, place, config) for place, tracker in enumerate(processor.trackers)]
    logits, stops = stepper.logits, fit(processor.gate.kinds.stops, stepper.logits).tolist()
    for step in range(config.max_new_tokens):
        states = [(row.tracker, beam.coverage) for row in rows for beam in row.beams]
        scores = process(logits.log_softmax(dim=-1))
        _discourage_repeats(scores, [beam.tokens for row in rows for beam in row.beams], config)
        choices, first = _choices(scores, states, processor.gate.apply(scores, states, step), rows[0].width), 0
        for row in rows:
            count = len(row.beams)
            row.extend(first, choices, stops)
            first += count
        going_on = [(beam.parent, beam.tokens[-1]) for row in rows for beam in row.beams]
        if not going_on:
            break
        logits = stepper.step(*torch.tensor(going_on, device=scores.device).T)
    return [tokens for row in rows for tokens in row.best()]


def _discourage_repeats(scores: Tensor, generated: Sequence[Tokens], config: GenerationConfig) -> None:
    """The library's own versions count the prompt, which holds the keywords, and its padding too."""
    if config.repetition_penalty != 1.0:
        tokens = torch.tensor(generated, dtype=torch.long, device=scores.device)
        scores.scatter_(1, tokens, scores.gather(1, tokens) * config.repetition_penalty)
    ban_repeats(scores, generated, config.no_repeat_ngram_size)


def _choices(
    scores: Tensor, states: Sequence[tuple[Tracker, Coverage]], moves: list[list[tuple[Move, float]]], width: int
) -> list[dict[int, float]]:
    """Each beam's likeliest tokens, its best moves and, under restrictions, a token that is sure to be allowed."""
    values, tokens = (each.tolist() for each in top_k(scores, width))
    choices = []
    for place, (tracker, coverage) in enumerate(states):
        own = dict(zip(tokens[place], values[place], strict=True)) | _best_moves(moves[place])
        if tracker.restrictions:
            sure = tracker.sure_token(coverage)
            own[sure] = max(float(scores[place, sure]), LAST_RESORT)
        choices.append({token: value for token, value in own.items() if value > BANNED_BELOW})
    return choices


def _best_moves(moves: list[tuple[Move, float]]) -> dict[int, float]:
    """For each keyword, its likeliest start and its likeliest continuation, however unlikely they are."""
    best: dict[tuple[int, bool], tuple[int, float]] = {}
    for move, score in moves:
        key = (move.keyword, move.continues)
        if key not in best or score > best[key][1]:
            best[key] = move.token, score
    return dict(best.values())
