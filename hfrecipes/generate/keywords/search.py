"""The default search for keywords: beams at every level of coverage, ranked by the model's own likelihood."""

import copy
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, PreTrainedTokenizerBase

from hfrecipes.errors import UserError
from hfrecipes.generate.engine import decode, unpadded
from hfrecipes.generate.fast.loops import ban_repeats, top_tokens
from hfrecipes.generate.fast.stepper import LibraryStepper, Stepper, completed, open_stepper
from hfrecipes.generate.keywords.gate import BANNED_BELOW, Gate, end_tokens, fit, tracker_for
from hfrecipes.generate.keywords.processor import LAST_RESORT, KeywordProcessor
from hfrecipes.generate.keywords.tracker import Coverage, Move, Tracker
from hfrecipes.language.keywords import Restrictions, covers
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


@torch.no_grad()
def search(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    inputs: Mapping[str, torch.Tensor],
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
    config = copy.deepcopy(config)
    config.update(**model.generation_config.to_dict(), defaults_only=True, allow_custom_entries=True)
    _check(config, len(keywords), len(inputs["input_ids"]))
    config.max_length = None
    config.return_dict_in_generate = False
    if config.eos_token_id is None:
        config.eos_token_id = tokenizer.eos_token_id
    inputs = {name: inputs[name].to(model.device) for name in ("input_ids", "attention_mask")}

    needs_generate = any(getattr(config, name, None) not in (None, idle) for name, idle in _LEFT_TO_GENERATE.items())
    if needs_generate or not compat.takes_dynamic_cache(model):
        return _generate(model, tokenizer, inputs, keywords, config, exact, usual_tokens, restrictions)
    loop = _Loop(tokenizer, keywords, config, exact, restrictions)
    single = copy.deepcopy(config)
    single.update(
        num_beams=1,
        num_return_sequences=1,
        length_penalty=1.0,
        early_stopping=False,
        repetition_penalty=1.0,
        no_repeat_ngram_size=0,
    )
    if stepper := open_stepper(model, unpadded(inputs), completed(single, model.generation_config)):
        return loop.run(stepper, lambda scores: scores)
    return model.generate(**inputs, generation_config=single, custom_generate=loop.run_in_generate)


def _check(config: GenerationConfig, lists: int, rows: int) -> None:
    if config.max_new_tokens is None:
        raise UserError("The keyword search needs a token budget. Set max_new_tokens.")
    if lists != rows:
        raise UserError(f"There are {lists} keyword lists for {rows} rows. Give one list for each row.")
    for name in TAKING_TOKENS_BACK:
        if getattr(config, name, None):
            raise UserError(f"Keywords cannot be guaranteed with {name}, which takes tokens back. Leave it unset.")


def _generate(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    inputs: Mapping[str, torch.Tensor],
    keywords: Sequence[Sequence[str]],
    config: GenerationConfig,
    exact: bool,
    usual_tokens: int | None,
    restrictions: Sequence[Restrictions],
) -> list[list[int]]:
    ends = end_tokens(tokenizer, config.eos_token_id)
    processor = KeywordProcessor(
        tokenizer,
        keywords,
        config.max_new_tokens,
        exact=exact,
        eos_token_id=sorted(ends),
        usual_tokens=usual_tokens,
        restrictions=restrictions,
    )
    outputs = decode(model, tokenizer, inputs, config, processor)
    if config.do_sample and (config.num_beams or 1) > 1:
        # Sampled beams that find too few outputs fill up with dead ones. The row's best takes their place.
        copies = len(outputs) // len(keywords)
        for index, text in enumerate(tokenizer.batch_decode(outputs, skip_special_tokens=True)):
            row = index // copies
            covered = all(covers(text, word, exact=exact) for word in keywords[row] if word.strip())
            if not covered or (restrictions and restrictions[row].faults(text)):
                outputs[index] = outputs[index - index % copies]
    return outputs


class _Loop:
    """Runs the model on the live beams of all rows. A finished row leaves the batch, and costs nothing more."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        keywords: Sequence[Sequence[str]],
        config: GenerationConfig,
        exact: bool,
        restrictions: Sequence[Restrictions],
    ) -> None:
        self._config = config
        self._gate = Gate(tokenizer, config.max_new_tokens, config.eos_token_id)
        self._stops: list[bool] = []
        trackers = [
            tracker_for(tokenizer, row, config.max_new_tokens, exact, self._gate.ends, own)
            for row, own in zip_longest(keywords, restrictions)
        ]
        self._rows = [RowBeams(tracker, i, config) for i, tracker in enumerate(trackers)]

    def run_in_generate(
        self,
        model: PreTrainedModel,
        input_ids: torch.Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: object,
        generation_config: GenerationConfig,
        **model_kwargs: Any,
    ) -> list[list[int]]:
        """`generate` has run the encoder, and built the cache and the other processors."""
        stepper = LibraryStepper(model, input_ids, model_kwargs)
        return self.run(stepper, lambda scores: logits_processor(stepper.input_ids, scores))

    def run(self, stepper: Stepper, process: Callable[[torch.Tensor], torch.Tensor]) -> list[list[int]]:
        beams, logits = [beam for row in self._rows for beam in row.beams], stepper.logits
        for step in range(self._config.max_new_tokens):
            scores = process(logits.log_softmax(dim=-1))
            self._discourage_repeats(scores, beams)
            self._extend(scores, step)
            beams = [beam for row in self._rows for beam in row.beams]
            if not beams:
                break
            parents, tokens = torch.tensor([(beam.parent, beam.tokens[-1]) for beam in beams], device=scores.device).T
            logits = stepper.step(parents, tokens)
        return [tokens for row in self._rows for tokens in row.best()]

    def _discourage_repeats(self, scores: torch.Tensor, beams: list[Beam]) -> None:
        """The library's own versions count the prompt, which holds the keywords, and its padding too."""
        if (penalty := self._config.repetition_penalty or 1.0) != 1.0:
            written = torch.tensor([beam.tokens for beam in beams], dtype=torch.long, device=scores.device)
            scores.scatter_(1, written, scores.gather(1, written) * penalty)
        ban_repeats(scores, [beam.tokens for beam in beams], self._config.no_repeat_ngram_size)

    def _extend(self, scores: torch.Tensor, step: int) -> None:
        moves = self._gate.apply(
            scores, [(row.tracker, beam.coverage) for row in self._rows for beam in row.beams], step
        )
        values, tokens = (each.tolist() for each in top_tokens(scores, self._rows[0].width))
        if step == 0:
            self._stops = fit(self._gate.kinds.stops, scores).tolist()
        first = 0
        for row in self._rows:
            extensions = []
            for place, beam in enumerate(row.beams, first):
                choices = dict(zip(tokens[place], values[place], strict=True)) | _best_moves(moves[place])
                if (sure := row.tracker.sure_token(beam.coverage)) is not None:
                    choices[sure] = max(float(scores[place, sure]), LAST_RESORT)
                extensions += [
                    Extension(beam, place, token, beam.score + value)
                    for token, value in choices.items()
                    if value > BANNED_BELOW
                ]
            first += len(row.beams)
            row.extend(extensions, self._gate.ends, self._stops, is_last=step + 1 == self._config.max_new_tokens)


def _best_moves(moves: list[tuple[Move, float]]) -> dict[int, float]:
    """For each keyword, its likeliest start and its likeliest continuation, however unlikely they are."""
    best: dict[tuple[int, bool], tuple[int, float]] = {}
    for move, score in moves:
        key = (move.keyword, move.continues)
        if key not in best or score > best[key][1]:
            best[key] = move.token, score
    return dict(best.values())
