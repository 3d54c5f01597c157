"""Write a target from a source, with an encoder-decoder or a causal model."""

import dataclasses
import math
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import AutoModelForSeq2SeqLM, GenerationConfig

from hfrecipes.constraints.base import Constraint
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.metrics.catalog import TEXT_METRICS, Outputs
from hfrecipes.models.kinds import causal_class, require_kind
from hfrecipes.models.spec import ModelSpec
from hfrecipes.models.tokenizer import marks_languages
from hfrecipes.objectives import decoding
from hfrecipes.objectives.base import (
    Encoded,
    Evaluation,
    Objective,
    Prediction,
    Usage,
    changed_by_tokenizer,
    text_field,
)
from hfrecipes.objectives.options import (
    GenerationOptions,
    check_generation_fields,
    output_budget,
    task_generation_config,
)
from hfrecipes.objectives.prompts import Prompter
from hfrecipes.scoring.sums import UNSCORED

_NO_ROOM = "the prompt leaves no room for the target (raise objective.max_length)"


@dataclass(frozen=True, kw_only=True)
class TextToText(Objective):
    """Reads the fields `source` and `target`, and scores only the target."""

    constraint: Constraint | None = None
    constrained: bool = True
    """False leaves the constraint to the metrics, and decodes freely."""
    chat_template: bool = True
    """Prompt a causal model through its chat template, if it has one."""
    generation: Mapping[str, Any] = field(default_factory=dict)
    """`GenerationConfig` fields that become the model's defaults. `max_new_tokens` follows the training targets."""

    known_metrics = tuple(TEXT_METRICS)
    writes_text = True
    must_stop = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_generation_fields(self.generation, "objective.generation.")

    def model_class(self, spec: ModelSpec) -> Any:
        require_kind(spec, "causal", "encoder-decoder", example="HuggingFaceTB/SmolLM2-135M")
        if self.constraint and (reason := self.constraint.unfit(spec.tokenizer)):
            raise UserError(f"{spec.name} does not suit this recipe: {reason}. Use --model HuggingFaceTB/SmolLM2-135M.")
        if not spec.is_encoder_decoder:
            return causal_class(spec)
        if marks_languages(spec.tokenizer) and not spec.tokenizer.init_kwargs.get("tgt_lang"):
            raise UserError(
                f"{spec.name} marks each text with its language. Set model.source_language and model.target_language "
                f"to its codes for them, such as {spec.tokenizer.src_lang}."
            )
        return AutoModelForSeq2SeqLM

    def complete(self, row: Row, rng: random.Random) -> Row | None:
        return self.constraint.complete(row, rng) if self.constraint else None

    def encode(self, row: Row, spec: ModelSpec, *, scoring: bool) -> Encoded:
        if self.constraint and (reason := self.constraint.useless(row)):
            return Encoded([], dropped=reason)
        prompter, window = Prompter(spec, self.chat_template), self.window(spec)
        prompt, target = prompter.prompt(text_field(row, "source")), prompter.target(text_field(row, "target"))
        flaw = None if scoring else changed_by_tokenizer(row["target"], spec.detokenize(target[:-1]))
        # The end token is last, so a text that is cut loses it and does not teach the model to stop early.
        if spec.is_encoder_decoder:
            after = spec.wrapping[1]
            source = prompt if len(prompt) <= window else prompt[: window - len(after)] + after
            cut = max(len(prompt), len(target)) > window
            return Encoded([{"input_ids": source, "labels": target[:window]}], cut, flaw=flaw)
        lead = prompter.lead()
        if len(prompt) + len(lead) >= window:
            return Encoded([], dropped=_NO_ROOM)
        kept = (lead + target)[: window - len(prompt)]
        example = {"input_ids": prompt + kept, "labels": [UNSCORED] * len(prompt) + kept}
        return Encoded([example], kept != lead + target, flaw=flaw)

    def review(self, rows: Iterable[Row]) -> str | None:
        return self.constraint.review(list(rows)) if self.constraint else None

    def describe(self, rows: Iterable[Row]) -> list[str]:
        return self.constraint.describe(rows) if self.constraint else []

    def fit(self, longest_label: int, usual_label: int) -> "TextToText":
        generation = {"max_new_tokens": output_budget(longest_label), **self.generation}
        return dataclasses.replace(
            self, generation=generation, constraint=self.constraint and self.constraint.fit(usual_label)
        )

    def configure(self, model: Any, spec: ModelSpec) -> None:
        preset = dict(self.generation)
        if not spec.is_encoder_decoder:  # Plain `generate` would also ban the prompt's words; `predict` does not.
            preset.pop("no_repeat_ngram_size", None)
        elif marks_languages(spec.tokenizer):
            preset = _language_start(model, spec) | preset
        ends = [Prompter(spec, self.chat_template).end_id()]
        model.generation_config = task_generation_config(model.generation_config, ends, spec.pad_id, preset)

    def method(self, spec: ModelSpec) -> dict[str, Any]:
        method = super().method(spec) | {"constrained": bool(self.constraint and self.constrained), **self.generation}
        return method | ({"baseline": "the input copied out"} if self._metrics_of_copying() else {})

    def _metrics_of_copying(self) -> list[str]:
        return [name for name in self.metrics if name in ("bleu", "rouge_l", "exact_match", "set_f1")]

    def measure(self, evaluation: Evaluation) -> dict[str, float]:
        """Generates once for each prompt, or for each row if it samples. `free_*` is without the constraint."""
        if not self.metrics:
            return {}
        from hfrecipes.metrics.wrappers import compute_metrics  # Importing `evaluate` takes seconds.

        key = self.constraint.reference_key if self.constraint else lambda row: row["source"]
        references: dict[Any, list[str]] = {}
        prompts: dict[Any, Row] = {}
        for number, row in enumerate(evaluation.rows()):
            references.setdefault(key(row), []).append(row["target"])
            prompts.setdefault(number if self.generation.get("do_sample") else row["source"], row)
        rows = list(prompts.values())
        demands = [self.constraint.demands(row) if self.constraint else [] for row in rows]
        values: dict[str, float] = {}
        for prefix in ("", "free_") if self.constraint and self.constrained else ("",):
            texts = [prediction.output for prediction in evaluation.predict(rows, bool(prefix))]
            outputs = Outputs(texts, [references[key(row)] for row in rows], demands)
            exact = getattr(self.constraint, "exact", False)
            values |= {prefix + name: value for name, value in compute_metrics(self.metrics, outputs, exact).items()}
        if names := self._metrics_of_copying():
            copies = [" ".join(asked) or row["source"] for row, asked in zip(rows, demands, strict=True)]
            found = compute_metrics(names, dataclasses.replace(outputs, texts=copies), exact)
            values |= {f"baseline_{name}": value for name, value in found.items()}
        return values

    def marks(self, output: str, row: Row) -> list[tuple[int, int]]:
        return self.constraint.marks(output, row) if self.constraint else []

    def demo_options(self) -> dict[str, str]:
        return self.constraint.demo_options() if self.constraint else {}

    def implied_inputs(self, options: GenerationOptions) -> list[Row]:
        return [{}] if self.constraint and not self.constraint.needs_input else []

    def request(self, options: GenerationOptions, spec: ModelSpec) -> Row:
        fields = self.constraint.request(options.form, options.template, options.start) if self.constraint else None
        if fields is not None and (options.template or options.start) and (options.free or not self.constrained):
            raise UserError("--template and --start are kept by the constraint, which --free switches off.")
        return super().request(options, spec) if fields is None else fields

    def predict(
        self, model: Any, spec: ModelSpec, rows: Sequence[Row], options: GenerationOptions
    ) -> list[list[Prediction]]:
        constraint = self.constraint if self.constrained and not options.free else None
        config = options.resolve(model.generation_config)
        config.no_repeat_ngram_size = {**self.generation, **options.config}.get("no_repeat_ngram_size")
        prompter = Prompter(spec, self.chat_template)
        prompts = [prompter.prompt(text_field(row, "source")) + prompter.lead() for row in rows]
        may_grow = not options.max_new_tokens and "max_new_tokens" not in options.config
        results: list[list[Prediction]] = [[] for _ in rows]
        budgets = {}
        for at, (row, prompt) in enumerate(zip(rows, prompts, strict=True)):
            wanted = config.max_new_tokens
            if constraint and may_grow and (needed := constraint.budget(spec.tokenizer, row)) > wanted:
                wanted = math.ceil(needed / 64) * 64  # Rounded, so that such rows can still share a batch.
            budget = decoding.room_for_output(spec, prompt, wanted)
            reason = None if budget else decoding.too_long(spec, prompt)
            if constraint and budget:
                reason = constraint.refusal(spec.tokenizer, row, budget)
            if reason:
                results[at] = [Prediction("", "refused", reason)] * options.samples
            else:
                budgets[at] = budget

        def write(group: list[int], budget: int, enforced: Constraint | None) -> None:
            inputs = decoding.prompt_inputs(model, spec, [prompts[at] for at in group])
            limited = decoding.with_budget(config, budget)
            if enforced:
                outputs = enforced.search(model, spec.tokenizer, inputs, [rows[at] for at in group], limited)
            else:
                outputs = decoding.generate_tokens(model, spec, inputs, limited)
            for number, at in enumerate(group):
                own = outputs[number * options.samples : (number + 1) * options.samples]
                results[at] = [self._judge(ids, rows[at], spec, config, constraint) for ids in own]

        for budget, group in decoding.by_budget(budgets).items():
            if constraint and constraint.tries_free_first(config):
                write(group, budget, None)
                group = [at for at in group if any(each.status != "ok" for each in results[at])]
            if group:
                write(group, budget, constraint)
        return results

    def _judge(
        self, ids: list[int], row: Row, spec: ModelSpec, config: GenerationConfig, enforced: Constraint | None
    ) -> Prediction:
        ids, ended = decoding.split_end(ids, config)
        text = spec.detokenize(ids)
        text = text.rstrip().lstrip("\n") if "\n" in text.strip() else text.strip()  # A poem keeps its first indent.
        if enforced and (faults := enforced.faults(text, row)):
            return Prediction("", "refused", "no output met the constraint: " + "; ".join(faults))
        return Prediction(
            text, "ok" if ended else "cut_off", self.constraint.note(text, row) if self.constraint else ""
        )

    def example_input(self) -> Row:
        return self.constraint.example() if self.constraint else {}

    def usage(self, spec: ModelSpec, row: Row) -> Usage:
        prompter = Prompter(spec, self.chat_template)
        notes = {}
        if self.constraint:
            sentence, setup = self.constraint.usage(spec.tokenizer, row)
            notes[sentence] = setup + prompter.output_code(", logits_processor=[processor], max_new_tokens=budget")
        return Usage("text-generation", prompter.setup_code(row["source"], lead=True) + prompter.output_code(), notes)


def _language_start(model: Any, spec: ModelSpec) -> dict[str, int | None]:
    """The decoder starts as it does in training: mBART with the language's code, and mBART-50 just before it."""
    before, after = spec.target_wrapping
    start = {"forced_bos_token_id": before[0] if before else None}
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        labels = torch.tensor([before + spec.tokenize_target("a") + after])
        start["decoder_start_token_id"] = int(model.prepare_decoder_input_ids_from_labels(labels=labels)[0, 0])
    return start
