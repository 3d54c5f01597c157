"""Write a target from a source, with an encoder-decoder or a causal model."""

import itertools
import math
import random
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from transformers import AutoModelForSeq2SeqLM, GenerationConfig, PreTrainedModel

from hfrecipes.compute.batch import UNSCORED
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.generate.engine import Engine, batched, by_budget, split_end, with_budget
from hfrecipes.generate.guarantee import OutputConstraint
from hfrecipes.generate.options import GenerationOptions, output_budget
from hfrecipes.generate.predictor import Prediction, Usage, refused
from hfrecipes.losses.base import Loss
from hfrecipes.losses.likelihood import Likelihood
from hfrecipes.metrics.text import TEXT_METRICS
from hfrecipes.modeling.kinds import causal_class, require_kind
from hfrecipes.modeling.prompts import Prompter, Shot
from hfrecipes.modeling.spec import ModelSpec, marks_languages
from hfrecipes.recipe.settings import Settings
from hfrecipes.recipe.spec import Recipe
from hfrecipes.tasks.base import GenerativeTask, Task
from hfrecipes.tasks.encoding import Encoded, Example, changed_by_tokenizer, text_field
from hfrecipes.tasks.evaluator import Case, OutputScores
from hfrecipes.tasks.objective import GenerativeObjective, Suggestion, enough_epochs, is_english
from hfrecipes.tasks.seq2seq.vocabulary import suit_t5, unread
from hfrecipes.tasks.writing import OF_REFERENCES, WritingEvaluator

LEARNED_ROWS = 100_000
SMALL_T5_RATE = 1e-3
SMALL_WINDOW = 512
"""That of a T5 or an encoder."""
_STEPS_FOR_T5 = 190
_BASE_WIDTH = 768
_NO_ROOM = "the prompt leaves no room for the target (raise objective.max_length)"


@dataclass(frozen=True, kw_only=True)
class TextToText(GenerativeObjective):
    """Reads the fields `source` and `target`, and scores only the target."""

    constraint: OutputConstraint | None = None
    constrained: bool = True
    """False leaves the constraint to the metrics, and decodes freely."""
    chat_template: bool = True
    """Prompt a causal model through its chat template, if it has one."""
    copy_weight: float = 1.0
    """How many times a target's first use of each of the prompt's tokens counts in training."""
    small_model: str | None = None
    """A T5 to start from where it will do: the rows are short and English, and its vocabulary can spell them."""

    known_metrics: ClassVar[tuple[str, ...]] = TEXT_METRICS
    has_own_guarantee: ClassVar[bool] = False
    """Whether its task constrains and checks the outputs itself, with no `constraint`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.copy_weight > 0:
            raise UserError(f"objective.copy_weight must be above 0, such as 3, not {self.copy_weight}.")

    def build_loss(self, model: PreTrainedModel, *, sharded: bool = False) -> Loss:
        loss = super().build_loss(model, sharded=sharded)
        if self.copy_weight == 1:
            return loss
        if type(loss) is not Likelihood:
            raise UserError(
                "objective.copy_weight does not go with a mixture's router loss. Set it to 1, or add --lora."
            )
        return Likelihood(loss.tokens, copy_weight=self.copy_weight)

    def idle_settings(self, recipe: Recipe) -> dict[str, str]:
        if self.constraint or self.has_own_guarantee:
            return {"small_model": "a guarantee keeps the recipe's model"}
        return {"constrained": "this recipe has no constraint", **self._with_own_model(recipe, "small_model")}

    def _with_own_model(self, recipe: Recipe, *names: str) -> dict[str, str]:
        """These fields, each of which names another model, as idle where the run needs the recipe's."""
        shares_tokens = recipe.teacher and not (recipe.teacher.is_url or recipe.data.unlabelled)
        if shares_tokens or (self.max_length or 0) > SMALL_WINDOW:
            reason = f"a teacher's probabilities and a window above {SMALL_WINDOW} keep the recipe's model"
            return dict.fromkeys(names, reason)
        return {}

    def data_defaults(self, recipe: Recipe, rows: Iterable[Row], named: ModelSpec | None) -> Suggestion | None:
        may_be_small = named.name == self.small_model if named else "small_model" not in self.idle_settings(recipe)
        if not self.small_model or recipe.lora or not may_be_small:
            return None
        first = list(itertools.islice(rows, LEARNED_ROWS))
        settings = small_t5_settings(recipe, len(first), _STEPS_FOR_T5)
        if named:
            return Suggestion(settings, "The model is a small T5")
        pairs = [(text_field(row, "source"), text_field(row, "target").strip()) for row in first]
        if not (is_english({"text": " ".join(pair)} for pair in pairs) and suit_t5(pairs)):
            return None
        return Suggestion({"model.name": self.small_model, **settings}, "The rows are short and English")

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

    def output_faults(self, output: str, row: Row, spec: ModelSpec | None) -> list[str]:
        return self.constraint.faults(output, row) if self.constraint else []

    @property
    def checks_outputs(self) -> bool:
        return bool(self.checker or self.constraint or self.has_own_guarantee)

    def short_run_defaults(self, spec: ModelSpec, rate: float) -> Settings:
        """Only where that has been seen to learn as much."""
        return short_t5_settings(spec) if self.constraint else {}

    def fit(self, longest_label: int, usual_label: int) -> "TextToText":
        generation = {"max_new_tokens": output_budget(longest_label), **self.generation}
        return replace(self, generation=generation, constraint=self.constraint and self.constraint.fit(usual_label))

    def build_task(self, spec: ModelSpec) -> Task:
        constrained, exact = bool(self.constraint and self.constrained), getattr(self.constraint, "exact", False)
        method = {"constrained": constrained, **self.generation}
        if {*self.metric_names, self.primary_metric} & set(OF_REFERENCES) or self.own_metrics:
            method["baseline"] = "the input copied out"
        evaluator = _TextEvaluator(self, wanted=self.metric_names, has_free=constrained, method=method, exact=exact)
        return Writer(self, spec, evaluator)


def short_t5_settings(spec: ModelSpec) -> Settings:
    is_t5 = spec.config.model_type == "t5" and spec.config.hidden_size <= _BASE_WIDTH
    return {"freeze": 0.0, "dropout": False} if is_t5 else {}


def small_t5_settings(recipe: Recipe, rows: int, steps: int) -> Settings:
    epochs = enough_epochs(recipe, rows, steps)
    return {"learning_rate": SMALL_T5_RATE, **(epochs.settings if epochs else {})}


class Writer(GenerativeTask):
    settings: TextToText

    cuts_rows = True
    must_stop = True

    @property
    def prompter(self) -> Prompter:
        return Prompter(self.spec, self.settings.chat_template)

    @property
    def generation(self) -> Mapping[str, Any]:
        preset = dict(self.settings.generation)
        if not self.spec.is_encoder_decoder:  # Plain `generate` would also ban the prompt's words; `decode` does not.
            preset.pop("no_repeat_ngram_size", None)
        return preset

    def encode(self, row: Row, *, scoring: bool) -> Encoded[Example]:
        if self.settings.constraint and (reason := self.settings.constraint.useless(row)):
            return Encoded([], dropped=reason)
        return self.encode_pair(text_field(row, "source"), text_field(row, "target"), scoring)

    def encode_pair(self, source_text: str, target_text: str, scoring: bool) -> Encoded[Example]:
        spec, prompter, window = self.spec, self.prompter, self.window
        prompt, target = prompter.prompt(source_text), prompter.target(target_text)
        warnings = [] if scoring else changed_by_tokenizer(target_text, spec.detokenize(target[:-1]))
        # The end token is last, so a text that is cut loses it and does not teach the model to stop early.
        if spec.is_encoder_decoder:
            after = spec.wrapping[1]
            source = prompt if len(prompt) <= window else prompt[: window - len(after)] + after
            cut = max(len(prompt), len(target)) > window
            return Encoded([Example.of(source, target[:window])], cut, warnings=warnings)
        lead = prompter.lead()
        if len(prompt) + len(lead) >= window:
            return Encoded([], truncated=True, dropped=_NO_ROOM)
        kept = (lead + target)[: window - len(prompt)]
        example = Example.of(prompt + kept, [UNSCORED] * len(prompt) + kept)
        return Encoded([example], kept != lead + target, warnings=warnings)

    def review(self, rows: Iterable[Row]) -> str | None:
        return self.settings.constraint.review(list(rows)) if self.settings.constraint else None

    def describe(self, rows: Iterable[Row]) -> list[str]:
        return self.settings.constraint.describe(rows) if self.settings.constraint else []

    def predict(self, engine: Engine, rows: Sequence[Row], options: GenerationOptions) -> list[list[Prediction]]:
        constraint = self.settings.constraint if self.settings.constrained and not options.free else None
        config, tokenizer = self._config(engine, rows, options), engine.spec.tokenizer
        prompts, results, budgets = list(map(self._prompt, rows)), {}, {}
        for at, (row, prompt) in enumerate(zip(rows, prompts, strict=True)):
            wanted = config.max_new_tokens
            if constraint and not options.limits_tokens and (needed := constraint.budget(tokenizer, row)) > wanted:
                wanted = math.ceil(needed / 64) * 64  # Rounded, so that such rows can still share a batch.
            budget = engine.room_for_output(prompt, wanted)
            if not budget:
                results[at] = refused(engine.too_long(prompt), options)
            elif constraint and (reason := constraint.refusal(tokenizer, row, budget)):
                results[at] = refused(reason, options)
            else:
                budgets[at] = budget

        def keep(group: list[int], outputs: list[list[int]], enforced: OutputConstraint | None) -> None:
            for at, samples in zip(group, batched(outputs, options.samples), strict=True):
                results[at] = [self._read(ids, rows[at], config, enforced) for ids in samples]

        def has_failed(at: int) -> bool:
            return any(
                each.status != "ok" or constraint.faults(each.output, rows[at]) for each in results[at] if constraint
            )

        free: dict[int, Prediction] = {}
        for budget, group in by_budget(budgets).items():
            limited = with_budget(config, budget)
            if not constraint or constraint.tries_free_first(config):
                keep(group, engine.generate([prompts[at] for at in group], limited), None)
                free |= {at: results[at][0] for at in group}
                group = list(filter(has_failed, group))
            if constraint and group:
                left = [prompts[at] for at in group], [rows[at] for at in group]
                keep(group, constraint.search(engine.in_torch(), *left, limited), constraint)
        return [[replace(each, free=free.get(at)) for each in results[at]] for at in range(len(rows))]

    def _prompt(self, row: Row) -> list[int]:
        return self.prompter.prompt(text_field(row, "source"), row.get("_shots", ())) + self.prompter.lead()

    def _config(self, engine: Engine, rows: Sequence[Row], options: GenerationOptions) -> GenerationConfig:
        config = options.resolve(engine.generation_config)
        config.no_repeat_ngram_size = {**self.settings.generation, **options.config}.get("no_repeat_ngram_size")
        return self.prompter.ending_at_shots(config, [row.get("_shots", ()) for row in rows])

    def _read(
        self, ids: list[int], row: Row, config: GenerationConfig, enforced: OutputConstraint | None
    ) -> Prediction:
        ids, ended = split_end(ids, config)
        text = self.spec.detokenize(ids)
        text = text.rstrip().lstrip("\n") if "\n" in text.strip() else text.strip()  # A poem keeps its first indent.
        if enforced and (faults := enforced.faults(text, row)):
            return Prediction("", "refused", "no output met the constraint: " + "; ".join(faults))
        prediction = Prediction(text, "ok" if ended else "cut_off")
        if constraint := self.settings.constraint:
            return replace(prediction, note=constraint.note(text, row), marks=constraint.marks(text, row))
        return prediction if self.settings.has_own_guarantee else prediction.flagged(unread(self.spec, row["source"]))

    def implied_inputs(self, options: GenerationOptions) -> list[Row]:
        return [{}] if self.settings.constraint and not self.settings.constraint.needs_input else []

    @property
    def takes_restrictions(self) -> bool:
        constraint = self.settings.constraint
        return bool(constraint and self.settings.constrained and constraint.takes_restrictions)

    @property
    def verse_options(self) -> Mapping[str, str]:
        return self.settings.constraint.options if self.settings.constraint else {}

    def option_fields(self, options: GenerationOptions) -> Row:
        constraint = self.settings.constraint
        fields = constraint.request(options.form, options.template, options.start) if constraint else None
        if fields is None:
            return super().option_fields(options)
        if (options.template or options.start) and (options.free or not self.settings.constrained):
            raise UserError("--template and --start are kept by the constraint, which --free switches off.")
        return fields

    def usage(self, made_up_row: Callable[[Row], Row]) -> Usage:
        prompter, constraint, notes = self.prompter, self.settings.constraint, {}
        row = made_up_row(constraint.example() if constraint else {})
        if constraint:
            sentence, setup = constraint.usage(self.spec.tokenizer, row)
            notes[sentence] = setup + prompter.output_code(", logits_processor=[processor], max_new_tokens=budget")
        return Usage("text-generation", prompter.setup_code(row["source"], lead=True) + prompter.output_code(), notes)


@dataclass(frozen=True)
class _TextEvaluator(WritingEvaluator):
    settings: TextToText

    def cases(self, rows: Iterable[Row]) -> list[Case]:
        """One for each prompt, or for each row if it samples."""
        constraint = self.settings.constraint
        key = constraint.reference_key if constraint else lambda row: row["source"]
        references: dict[Hashable, list[str]] = {}
        prompts: dict[Hashable, Row] = {}
        for number, row in enumerate(rows):
            references.setdefault(key(row), []).append(row["target"])
            prompts.setdefault(number if self.settings.generation.get("do_sample") else row["source"], row)
        return [
            Case(row, row["source"], references[key(row)], constraint.requirements(row) if constraint else [])
            for row in prompts.values()
        ]

    def shots(self, row: Row) -> Iterator[Shot]:
        yield Shot(row["source"], row["target"])

    def trivial_scores(self, cases: Sequence[Case]) -> OutputScores:
        """Those of the input, copied out. It has every keyword, so only the references judge it."""
        evaluator = replace(self, wanted=[name for name in self.wanted if name in OF_REFERENCES])
        copies = [" ".join(case.requirements) or case.question for case in cases]
        return evaluator.score_outputs(cases, copies, self.primary_metric(cases), "baseline_")
