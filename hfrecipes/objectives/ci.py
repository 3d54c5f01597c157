"""Fill a rigid form, character by character, with SongNet."""

import random
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from transformers import AutoModelForCausalLM

from hfrecipes.constraints.ci.processor import CiProcessor, refusal
from hfrecipes.constraints.ci.streams import LINE_END, SYMBOLS, streams, token_ids
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.language.ci import BLANK, LOST, MARKS, RHYME, Pattern, as_sentences, rhyming_lines
from hfrecipes.metrics import ci
from hfrecipes.metrics.integrity import integrity
from hfrecipes.models.kinds import require_kind
from hfrecipes.models.loading import load_judge
from hfrecipes.models.spec import ModelSpec
from hfrecipes.objectives import decoding
from hfrecipes.objectives.base import Encoded, Evaluation, Example, Objective, Prediction, Usage
from hfrecipes.objectives.ci_requests import poem_lines, requested_pattern, template_records, usual_patterns
from hfrecipes.objectives.options import GenerationOptions, check_generation_fields, task_generation_config
from hfrecipes.scoring.shapes import CausalShape
from hfrecipes.scoring.sums import UNSCORED, Scorer
from hfrecipes.scoring.tokens import TokenScorer

_USAGE = """\
import hfrecipes.models  # Registers SongNet with the Auto classes.
from hfrecipes.constraints import CiProcessor
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name)
# _ is any character, * one that rhymes, and all else is kept. model.config.tunes has each tune's template.
processor = CiProcessor(tokenizer, ["_____，____*。_____，____*。"])
output = model.generate(**processor.inputs(), logits_processor=[processor], max_new_tokens=processor.max_new_tokens)
print(tokenizer.decode(output[0], skip_special_tokens=True))
"""
# A free poem may run this far past its form before it is cut off.
_OVERRUN = 16


class _StreamShape(CausalShape):
    columns = CausalShape.columns | {"format_ids", "segment_ids", "countdown_ids", "tune_ids"}
    untrimmed = frozenset({"tune_ids"})
    is_probed = False


@dataclass(frozen=True, kw_only=True)
class RigidFormat(Objective):
    """Reads the fields `lines` and, if there is one, `tune`."""

    reveal: float = 0.2
    """The share of characters that training shows in the format stream, which teaches polishing."""
    constrained: bool = True
    integrity_model: str | None = None
    """A causal model, such as a `pretrain_gpt` run on the same poems. With one, `integrity` is reported."""
    generation: Mapping[str, Any] = field(default_factory=lambda: {"do_sample": True, "top_k": 32})

    known_metrics = ("format", "rhyme", "distinct")
    symbols = SYMBOLS

    writes_text = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_generation_fields(self.generation, "objective.generation.")
        if not 0 <= self.reveal <= 1 / 3:
            raise UserError(f"objective.reveal must be from 0 to 0.33, not {self.reveal}.")

    def model_class(self, spec: ModelSpec) -> Any:
        require_kind(spec, "songnet")
        if spec.tokenize("，。") != spec.tokenizer.convert_tokens_to_ids(["，", "。"]):
            raise UserError("SongNet writes one character at a time. Set model.vocabulary=characters.")
        return AutoModelForCausalLM

    def corpus_text(self, row: Row) -> str:
        return row.get("tune", "") + "".join(poem_lines(row)).replace(LOST, "")

    def encode(self, row: Row, spec: ModelSpec, *, scoring: bool) -> Encoded:
        lines = poem_lines(row)
        if {LOST, BLANK, RHYME} & set("".join(lines)):
            return Encoded([], dropped=f"a lost character ({LOST}, {BLANK} or {RHYME})")
        if not lines or any(line[-1] not in MARKS for line in lines):
            return Encoded([], dropped=f"a line with no closing mark ({MARKS})")
        ids = token_ids(spec.tokenizer, lines)
        if len(ids) >= self.window(spec):
            return Encoded([], dropped="longer than the window (raise model.context)")
        example = {"input_ids": [spec.tokenizer.bos_token_id, *ids], "labels": [UNSCORED, *ids]}
        described = streams(spec.tokenizer, Pattern.of_poem(lines, row.get("tune", "")))
        return Encoded([example | described | ({} if scoring else {"revealable": [1]})])

    def remember(self, spec: ModelSpec, rows: Iterable[Row]) -> ModelSpec:
        usable = (row for row in rows if self.encode(row, spec, scoring=True).examples)
        spec.config.tunes = (spec.config.tunes or {}) | usual_patterns(usable)
        return spec

    def draw(self, example: Example, spec: ModelSpec, rng: random.Random) -> Example:
        example = dict(example)
        # Half of the poems show nothing, as when a poem is written afresh. The rest show twice the share on average.
        if example.pop("revealable", None) and rng.random() < 0.5:
            share = rng.uniform(self.reveal, 3 * self.reveal)
            pairs = zip(example["format_ids"], example["input_ids"][1:], strict=True)
            example["format_ids"] = [token if rng.random() < share else symbol for symbol, token in pairs]
        return example

    def scorer(self, model: Any, *, sharded: bool = False) -> Scorer:
        return TokenScorer(model, _StreamShape, sharded=sharded)

    def configure(self, model: Any, spec: ModelSpec) -> None:
        preset = {"max_new_tokens": self.window(spec) - 1, **self.generation}
        model.generation_config = task_generation_config(model.generation_config, [spec.end_id], spec.pad_id, preset)

    def method(self, spec: ModelSpec) -> dict[str, Any]:
        return super().method(spec) | {"constrained": self.constrained, **self.generation}

    def measure(self, evaluation: Evaluation) -> dict[str, float]:
        """Each held-out poem's form is filled anew. `free_*` is the same metric where the model ends its own lines."""
        rows = list(evaluation.rows())
        references = [poem_lines(row) for row in rows]
        judge = load_judge(self.integrity_model) if self.integrity_model else None
        values: dict[str, float] = {}
        for prefix in ("", "free_") if self.constrained else ("",):
            poems = [prediction.output.split() for prediction in evaluation.predict(rows, bool(prefix))]
            groups = {
                "format": ci.format_f1(poems, references),
                "rhyme": ci.rhyme_f1(poems, references),
                "distinct": ci.distinct(poems),
            }
            values |= {prefix + name: value for group in self.metrics for name, value in groups[group].items()}
            if judge:
                values[prefix + "integrity"] = integrity(*judge, [as_sentences(lines) for lines in poems])
        return values

    def request(self, options: GenerationOptions, spec: ModelSpec) -> Row:
        if options.start:
            raise UserError("--start is for English verse. Write the opening into a --template, as in 春风___，____*。")
        return {"form": options.form} if options.form else {}

    def marks(self, output: str, row: Row) -> list[tuple[int, int]]:
        lines = list(re.finditer(r"\S+", output))
        return [
            (lines[at].end() - 2, lines[at].end() - 1)
            for at in rhyming_lines([line[0] for line in lines])
            if len(lines[at][0]) > 1
        ]

    def demo_options(self) -> dict[str, str]:
        return {"template": "_雨___，____到。"}

    def implied_inputs(self, options: GenerationOptions) -> list[Row]:
        if options.template:
            return [{"template": record} for record in template_records(options.template)]
        return [{}] if options.form else []

    def predict(
        self, model: Any, spec: ModelSpec, rows: Sequence[Row], options: GenerationOptions
    ) -> list[list[Prediction]]:
        constrained = self.constrained and not options.free
        limit = min(options.max_new_tokens or self.window(spec), self.window(spec) - 1)
        results: list[list[Prediction]] = [[] for _ in rows]
        patterns = {}
        for at, row in enumerate(rows):
            try:
                patterns[at] = self._pattern(
                    {"template": options.template or "", **row}, spec, limit if constrained else None
                )
            except UserError as error:
                results[at] = [Prediction("", "refused", str(error))] * options.samples
        if not patterns:
            return results
        processor = CiProcessor(spec.tokenizer, list(patterns.values()))
        budget = min(limit, processor.max_new_tokens + _OVERRUN * (not constrained))
        config = decoding.with_budget(options.resolve(model.generation_config), budget)
        inputs = {name: values.to(model.device) for name, values in processor.inputs().items()}
        outputs = decoding.generate_tokens(model, spec, inputs, config, [processor] * constrained)
        accepted = list(patterns)
        for number, ids in enumerate(outputs):
            at = accepted[number // options.samples]
            results[at].append(_judged(ids, spec, config, patterns[at] if constrained else None))
        return results

    def _pattern(self, row: Row, spec: ModelSpec, limit: int | None) -> Pattern:
        pattern = requested_pattern(row, spec.config.tunes or {})
        if reason := refusal(spec.tokenizer, pattern):
            raise UserError(reason)
        needed = len(token_ids(spec.tokenizer, pattern.lines))
        if limit and needed > limit:
            raise UserError(
                f"the form needs {needed} tokens, and --max-new-tokens or the model's window allows {limit}"
            )
        return pattern

    def usage(self, spec: ModelSpec, row: Row) -> Usage:
        return Usage("text-generation", _USAGE)


def _judged(ids: list[int], spec: ModelSpec, config: Any, enforced: Pattern | None) -> Prediction:
    ids, ended = decoding.split_end(ids, config)
    tokens = spec.tokenizer.convert_ids_to_tokens(ids)
    lines = "".join("\n" if token == LINE_END else token * (len(token) == 1) for token in tokens).split()
    if enforced and (faults := enforced.faults(lines)):
        return Prediction("", "refused", "no output met the form: " + "; ".join(faults))
    return Prediction("\n".join(lines), "ok" if ended else "cut_off")
