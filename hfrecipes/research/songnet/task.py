"""Fill a rigid form, character by character, with SongNet."""

import itertools
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from transformers import AutoModelForCausalLM, GenerationConfig

from hfrecipes.compute.batch import UNSCORED, to_device
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.generate.engine import Engine, batched, decode, split_end, with_budget
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.generate.predictor import Prediction, Usage, refused
from hfrecipes.modeling.architectures import ARCHITECTURES, Architecture
from hfrecipes.modeling.kinds import require_kind
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.research.songnet.metrics import distinct, format_f1, integrity, load_judge, rhyme_f1
from hfrecipes.research.songnet.model import LINE_END, SYMBOLS, new_songnet, streams, token_ids
from hfrecipes.research.songnet.patterns import (
    BLANK,
    LOST,
    MARKS,
    RHYME,
    Pattern,
    as_sentences,
    poem_lines,
    requested_pattern,
    rhyming_lines,
    template_records,
    usual_patterns,
)
from hfrecipes.research.songnet.processor import CiProcessor, refusal
from hfrecipes.tasks.base import GenerativeTask, Task
from hfrecipes.tasks.encoding import Encoded, Example
from hfrecipes.tasks.evaluator import OF_TOKENS, Case, Evaluator
from hfrecipes.tasks.objective import GenerativeObjective

_USAGE = """\
import hfrecipes.models  # Registers SongNet with the Auto classes.
from hfrecipes.constraints import CiProcessor
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name)
# _ is any character, * one that rhymes, and all else is kept.
processor = CiProcessor(tokenizer, ["_____，____*。_____，____*。"])
output = model.generate(**processor.inputs(), logits_processor=[processor], max_new_tokens=processor.max_new_tokens)
print(tokenizer.decode(output[0], skip_special_tokens=True))
"""
# A free poem may run this far past its form before it is cut off.
_OVERRUN = 16


ARCHITECTURES["songnet"] = Architecture(new_songnet)


@dataclass(frozen=True, kw_only=True)
class RigidFormat(GenerativeObjective):
    """Reads the fields `lines` and, if there is one, `tune`."""

    reveal: float = 0.2
    """The share of characters that training shows in the format stream, which teaches polishing."""
    constrained: bool = True
    integrity_model: str | None = None
    """A causal model, such as a `pretrain_gpt` run on the same poems. With one, `integrity` is reported."""
    generation: Mapping[str, Any] = field(default_factory=lambda: {"do_sample": True, "top_k": 32})

    known_metrics = ("format", "rhyme", "distinct")
    symbols = SYMBOLS

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.reveal <= 1 / 3:
            raise UserError(f"objective.reveal must be from 0 to 0.33, not {self.reveal}.")

    def model_class(self, spec: ModelSpec) -> Any:
        require_kind(spec, "songnet")
        if spec.tokenize("，。") != spec.tokenizer.convert_tokens_to_ids(["，", "。"]):
            raise UserError("SongNet writes one character at a time. Set model.vocabulary=characters.")
        return AutoModelForCausalLM

    def corpus_text(self, row: Row) -> str:
        return row.get("tune", "") + "".join(poem_lines(row)).replace(LOST, "")

    def update_config(self, spec: ModelSpec, rows: Iterable[Row]) -> ModelSpec:
        task = self.build_task(spec)
        usable = (row for row in rows if task.encode(row, scoring=True).examples)
        spec.config.tunes = (spec.config.tunes or {}) | usual_patterns(usable)
        return spec

    def build_task(self, spec: ModelSpec) -> Task:
        method = {"constrained": self.constrained, **self.generation}
        wanted = [*self.metric_names, "integrity"] if self.integrity_model else self.metric_names
        evaluator = _FormEvaluator(judge=self.integrity_model, wanted=wanted, has_free=self.constrained, method=method)
        return _FormFiller(self, spec, evaluator)


class _FormFiller(GenerativeTask):
    settings: RigidFormat

    @property
    def generation(self) -> Mapping[str, Any]:
        return {"max_new_tokens": self.window - 1, **self.settings.generation}

    def encode(self, row: Row, *, scoring: bool) -> Encoded[Example]:
        lines, tokenizer = poem_lines(row), self.spec.tokenizer
        if {LOST, BLANK, RHYME} & set("".join(lines)):
            return Encoded([], dropped=f"a lost character ({LOST}, {BLANK} or {RHYME})")
        if not lines or any(line[-1] not in MARKS for line in lines):
            return Encoded([], dropped=f"a line with no closing mark ({MARKS})")
        ids = token_ids(tokenizer, lines)
        if len(ids) >= self.window:
            return Encoded([], dropped="longer than the window (raise model.context)")
        features = streams(tokenizer, Pattern.of_poem(lines, row.get("tune", "")))
        if not scoring:
            features["revealable"] = [1]
        return Encoded([Example.of([tokenizer.bos_token_id, *ids], [UNSCORED, *ids], **features)])

    def draw(self, example: Example, rng: random.Random) -> Example:
        features = dict(example.features)
        # Half of the poems show nothing, as when a poem is written afresh. The rest show twice the share on average.
        if features.pop("revealable", None) and rng.random() < 0.5:
            share = rng.uniform(self.settings.reveal, 3 * self.settings.reveal)
            pairs = zip(features["format_ids"], example.input_ids[1:], strict=True)
            features["format_ids"] = [token if rng.random() < share else symbol for symbol, token in pairs]
        return Example.of(example.input_ids, example.labels, **features)

    def predict(self, engine: Engine, rows: Sequence[Row], options: GenerationOptions) -> list[list[Prediction]]:
        constrained, tokenizer = self.settings.constrained and not options.free, self.spec.tokenizer
        limit = min(options.max_new_tokens or self.window, self.window - 1)
        results, patterns = {}, {}
        for at, row in enumerate(rows):
            try:
                asked = {"template": options.template or "", **row}
                patterns[at] = self._pattern(asked, limit if constrained else None)
            except UserError as error:
                results[at] = refused(str(error), options)
        if patterns:
            processor = CiProcessor(tokenizer, list(patterns.values()))
            budget = min(limit, processor.max_new_tokens + (0 if constrained else _OVERRUN))
            config = with_budget(options.resolve(engine.generation_config), budget)
            inputs = to_device(processor.inputs(), engine.device)
            outputs = decode(engine.in_torch().model, tokenizer, inputs, config, processor if constrained else None)
            for at, samples in zip(patterns, batched(outputs, options.samples), strict=True):
                results[at] = [self._read(ids, config, patterns[at] if constrained else None) for ids in samples]
        return [results[at] for at in range(len(rows))]

    def _pattern(self, row: Row, limit: int | None) -> Pattern:
        pattern = requested_pattern(row, self.spec.config.tunes or {})
        if reason := refusal(self.spec.tokenizer, pattern):
            raise UserError(reason)
        needed = len(token_ids(self.spec.tokenizer, pattern.lines))
        if limit and needed > limit:
            raise UserError(
                f"the form needs {needed} tokens, and --max-new-tokens or the model's window allows {limit}"
            )
        return pattern

    def _read(self, ids: list[int], config: GenerationConfig, enforced: Pattern | None) -> Prediction:
        ids, ended = split_end(ids, config)
        tokens = self.spec.tokenizer.convert_ids_to_tokens(ids)
        lines = "".join(
            "\n" if token == LINE_END else token for token in tokens if len(token) == 1 or token == LINE_END
        ).split()
        if enforced and (faults := enforced.faults(lines)):
            return Prediction("", "refused", "no output met the form: " + "; ".join(faults))
        ends = list(itertools.accumulate(len(line) + 1 for line in lines))
        rhymes = [(ends[at] - 3, ends[at] - 2) for at in rhyming_lines(lines) if len(lines[at]) > 1]
        return Prediction("\n".join(lines), "ok" if ended else "cut_off", marks=rhymes)

    def implied_inputs(self, options: GenerationOptions) -> list[Row]:
        if options.template:
            return [{"template": record} for record in template_records(options.template)]
        return [{}] if options.form else []

    @property
    def verse_options(self) -> Mapping[str, str]:
        return {"template": "_雨___，____到。"}

    def option_fields(self, options: GenerationOptions) -> Row:
        if options.start:
            raise UserError("--start is for English verse. Write the opening into a --template, as in 春风___，____*。")
        return {"form": options.form} if options.form else {}

    def usage(self, made_up_row: Callable[[Row], Row]) -> Usage:
        return Usage("text-generation", _USAGE)


@dataclass(frozen=True, kw_only=True)
class _FormEvaluator(Evaluator[str]):
    """Each held-out poem's form is filled anew. `free_*` is the same metric where the model ends its own lines."""

    judge: str | None
    """The model that measures `integrity`."""
    names: tuple[str, ...] = OF_TOKENS

    def measure(self, names: Sequence[str], cases: Sequence[Case], outputs: Sequence[str]) -> dict[str, float]:
        poems, references = [output.split() for output in outputs], [poem_lines(case.row) for case in cases]
        groups = {
            "format": format_f1(poems, references),
            "rhyme": rhyme_f1(poems, references),
            "distinct": distinct(poems),
        }
        if self.judge:
            sentences = [as_sentences(lines) for lines in poems]
            groups["integrity"] = {"integrity": integrity(*load_judge(self.judge), sentences)}
        return {name: value for group in names for name, value in groups[group].items()}
