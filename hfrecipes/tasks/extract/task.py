"""Turn a text into JSON fields that a schema accepts."""

import itertools
import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any

from transformers import AddedToken

from hfrecipes.data.clipping import clipped
from hfrecipes.data.columns import is_row_number
from hfrecipes.data.records import listing
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.generate.json import check_schema, grammar_for
from hfrecipes.language.schemas import (
    alternatives,
    as_written,
    copied_fields,
    fault,
    infer_schema,
    is_in_text,
    leaves,
    read_schema,
    without_absent,
)
from hfrecipes.limits import MAX_INPUT_CHARACTERS
from hfrecipes.metrics.stats import Measured
from hfrecipes.modeling.kinds import model_kind
from hfrecipes.modeling.opening import open_model
from hfrecipes.modeling.prompts import Shot
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.recipe.settings import Settings
from hfrecipes.recipe.spec import Pretrained, Recipe
from hfrecipes.tasks.base import Loader, Task
from hfrecipes.tasks.encoding import DataWarning, Encoded, Encoder, Example, text_field
from hfrecipes.tasks.evaluator import OF_TOKENS, Baseline, BaselineInputs, Case
from hfrecipes.tasks.extract.decoding import Field
from hfrecipes.tasks.extract.predictor import (
    NO_PLACE,
    Extraction,
    Extractor,
    parsed,
    window_schema,
    window_targets,
    windows_of,
)
from hfrecipes.tasks.extract.tagger import (
    FieldTagEncoder,
    FieldTagger,
    NeedsWriter,
    all_tags,
    check_taggable,
    tagged_fields,
)
from hfrecipes.tasks.matching import Item, Items, MatchEvaluator
from hfrecipes.tasks.objective import Suggestion, enough_epochs, is_english
from hfrecipes.tasks.seq2seq.task import PairEncoder, TextToText
from hfrecipes.tasks.tag.task import has_head, tagger_class, tags_of, with_tags

logger = logging.getLogger("hfrecipes")

LEARNED_ROWS = 100_000
MANY_ROWS = 3000
_STEPS = 50
_STEPS_FOR_T5 = 80
_STEPS_FOR_TAGGER = 200
_ENCODER_WINDOW = 512
_NARROW = 512
"""An encoder below this width takes a higher rate, and can afford more epochs."""
_EMPTY_SHARE = 0.1
_FEWEST_TEXT_TOKENS = 64
_LONGEST_AT_ONCE = 1500
"""About the characters that a T5 or an encoder reads in one pass."""
_BEYOND_T5 = re.compile(r"[^ -~’‘“”–—£€éèàöüä]|[{}<^~`]")


@dataclass(frozen=True, kw_only=True)
class Extract(TextToText):
    """Reads the fields `text`, `fields` (a dict) and `other_columns` (a dict of texts)."""

    schema: str | None = None
    """A JSON Schema file. By default the schema is inferred from the training rows."""
    fields: Sequence[str] = ()
    """The columns that hold the fields, where no one column has them all."""
    context: Sequence[str] | None = None
    """The columns that the model reads with the text. By default, all others but for ids."""
    encoder: str | None = None
    """A model to start from where every field is a stretch of the text or a choice, so that it can be tagged."""
    multilingual_encoder: str | None = None
    """The same where the texts are not English."""
    small_model: str | None = None
    """A T5 to start from where the rows are so many that it will do, and its vocabulary can spell them."""
    metrics: Sequence[str] = ("field_f1", "exact_match", "valid")

    known_metrics = ("field_f1", "exact_match", "valid", "precision", "recall")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.constraint:
            raise UserError("Extract takes no constraint. Its schema is one.")

    def corpus_text(self, row: Row) -> str:
        return f"{text_field(row, 'text')}\n{json.dumps(row.get('fields'), ensure_ascii=False)}"

    def model_class(self, spec: ModelSpec) -> Any:
        return tagger_class(spec) if _is_tagger(spec) else super().model_class(spec)

    def idle_settings(self, recipe: Recipe) -> dict[str, str]:
        shares_tokens = recipe.teacher and not (recipe.teacher.is_url or recipe.data.unlabelled)
        if recipe.lora or shares_tokens or recipe.rejection_sampling or (self.max_length or 0) > _ENCODER_WINDOW:
            ways = f"LoRA, a teacher's probabilities, rejection sampling and a window above {_ENCODER_WINDOW}"
            reason = f"{ways} keep the recipe's model"
            return dict.fromkeys(("encoder", "multilingual_encoder"), reason)
        return {}

    def data_defaults(self, recipe: Recipe, rows: Iterable[Row], named: ModelSpec | None) -> Suggestion | None:
        first = list(itertools.islice(rows, LEARNED_ROWS))
        if named and _is_tagger(named):
            return Suggestion(_tagger_settings(recipe, len(first), named), "The model is a tagger")
        encoder = self.encoder if is_english(first) else self.multilingual_encoder
        if encoder and not (named or self.idle_settings(recipe)):
            try:
                extraction = self._learned(first)
                _check_lengths(extraction, self._taggable(extraction, first), first)
            except NeedsWriter as error:
                logger.info(f"A model writes all the fields, since {error.reason}.")
            else:
                settings = _tagger_settings(recipe, len(first), open_model(Pretrained(encoder)))
                if len(first) >= MANY_ROWS:
                    settings["per_device_train_batch_size"] = 32
                return Suggestion({"model.name": encoder, **settings}, "Every field is copied or a choice")
        return self._writer_defaults(recipe, first[:MANY_ROWS], named)

    def _taggable(self, extraction: Extraction, rows: Sequence[Row]) -> list[Field]:
        if self.generation or not self.constrained or self.copy_weight != 1:
            raise NeedsWriter("objective.generation, objective.constrained and objective.copy_weight are for a writer")
        return check_taggable(extraction, rows)

    def _writer_defaults(self, recipe: Recipe, first: Sequence[Row], named: ModelSpec | None) -> Suggestion | None:
        if named and named.name == self.small_model and not recipe.lora:  # It has to learn its braces too.
            epochs = enough_epochs(recipe, len(first), _STEPS_FOR_T5)
            return Suggestion({"learning_rate": 1e-3, **(epochs.settings if epochs else {})}, "The model is a small T5")
        if named or not self.small_model or recipe.lora or len(first) < MANY_ROWS or not is_english(first):
            return enough_epochs(recipe, len(first), _STEPS)
        texts = (f"{row['text']} {[*leaves(row.get('fields')), *leaves(row.get('other_columns'))]}" for row in first)
        if sum(len(text) > _LONGEST_AT_ONCE or bool(_BEYOND_T5.search(text)) for text in texts) > 0.01 * MANY_ROWS:
            return None
        settings = {"model.name": self.small_model, "learning_rate": 1e-3, "num_train_epochs": 2}
        return Suggestion(settings, "The rows are many, short and English")

    def _given_schema(self) -> dict[str, object]:
        if not self.schema:
            return {}
        check_schema(schema := read_schema(self.schema), self.schema)
        return schema

    def _learned(self, first: Sequence[Row]) -> Extraction:
        schema = self._given_schema()
        others = list(dict.fromkeys(name for row in first for name in row.get("other_columns") or ()))
        extraction = Extraction(schema, self.schema, columns=_find(self.fields, others, "fields"))
        has_column = any("fields" in row for row in first)
        examples = [(row["text"], without_absent(extraction.fields(row))) for row in first]
        if not (objects := [fields for _, fields in examples if isinstance(fields, dict)]):
            raise UserError(
                "No training row has any fields. Name the column that has them as JSON with data.columns.fields=NAME, "
                f"or the columns that have one each, as in objective.fields={','.join(others[:3]) or 'name,date'}"
            )
        field_columns = extraction.columns or (() if has_column else extraction.schema["properties"])
        taken = {name.casefold() for name in field_columns}
        context = [name for name in others if name.casefold() not in taken and not is_row_number(name)]
        copied = copied_fields(each for each in examples if isinstance(each[1], dict))
        return replace(
            extraction,
            schema=schema or infer_schema(objects, copied),
            copied=copied,
            context=context if self.context is None else _find(self.context, others, "context"),
        )

    def update_config(self, spec: ModelSpec, rows: Iterable[Row]) -> ModelSpec:
        first = list(itertools.islice(rows, LEARNED_ROWS))
        extraction = self._learned(first)
        extraction = replace(extraction, text_tokens=_text_tokens(spec, extraction, first))
        grammar_for(extraction.schema, extraction.copied, "")  # It refuses what it cannot keep.
        spec.config.extraction = json.dumps(asdict(extraction), ensure_ascii=False)
        if not _is_tagger(spec):
            return _with_braces(spec)
        tags = all_tags(self._taggable(extraction, first))
        return with_tags(spec, tags, keep=has_head(spec) and tags == tags_of(spec))

    def _extraction(self, spec: ModelSpec) -> Extraction:
        if not (self.schema or hasattr(spec.config, "extraction")):
            raise UserError(f"{spec.name} has learned no fields. Train it, or give objective.schema=FILE.json.")
        stored = Extraction(**json.loads(getattr(spec.config, "extraction", '{"schema": {}}')))
        return stored if self.schema in (None, stored.schema_file) else replace(stored, schema=self._given_schema())

    def build_task(self, spec: ModelSpec) -> Task:
        return self._tagger_task(spec) if _is_tagger(spec) else self._writer_task(_with_braces(spec))

    def _tagger_task(self, spec: ModelSpec) -> Task:
        extraction, window = self._extraction(spec), self.window(spec)
        fields = tagged_fields(extraction)
        if all_tags(fields) != tags_of(spec):
            raise UserError(f"{spec.name} has not been trained to tag these fields. Train it with this schema.")
        tagger = FieldTagEncoder(spec, window, extraction, fields)
        evaluator = _FieldEvaluator(
            names=("loss", "accuracy"), wanted=self.metric_names, method={"unit": "words"}, extraction=extraction
        )
        encoder = _FieldEncoder(spec, window, extraction, tagger)
        return Task(Loader(spec, tagger_class(spec)), encoder, self.build_loss, FieldTagger(tagger), evaluator)

    def _writer_task(self, spec: ModelSpec) -> Task:
        extraction, loader, window = self._extraction(spec), self._loader(spec), self.window(spec)
        method = {"constrained": self.constrained, **self.generation, "baseline": None}
        encoder = _FieldEncoder(spec, window, extraction, _JsonEncoder(spec, window, loader.prompter, None, extraction))
        predictor = Extractor(extraction, loader.prompter, window, self.constrained)
        evaluator = _FieldEvaluator(wanted=self.metric_names, method=method, extraction=extraction)
        return Task(loader, encoder, self.build_loss, predictor, evaluator)


def _is_tagger(spec: ModelSpec) -> bool:
    return model_kind(spec) == "masked"


def _tagger_settings(recipe: Recipe, rows: int, spec: ModelSpec) -> Settings:
    rate, epochs = (3e-4, 5) if spec.config.hidden_size < _NARROW else (5e-5, 3)
    if enough := enough_epochs(recipe, rows, _STEPS_FOR_TAGGER):
        epochs = max(epochs, enough.settings["num_train_epochs"])
    return {"num_train_epochs": epochs} | ({} if recipe.lora else {"learning_rate": rate})


def _check_lengths(extraction: Extraction, fields: Sequence[Field], rows: Sequence[Row]) -> None:
    """A span is found in any window. A choice may rest on any part of the text, and a writer reads more at once."""
    whole = any(field.choices for field in fields)
    if fmean(len(extraction.source(row, None if whole else "")) > _LONGEST_AT_ONCE for row in rows) > 0.01:
        raise NeedsWriter("the choices rest on long texts" if whole else "the context is long")


def _text_tokens(spec: ModelSpec, extraction: Extraction, rows: Sequence[Row]) -> int | None:
    """A model misses fields in a text far longer than any that it was trained on, so it reads that in windows.

    Most of those windows have no field. A model that has never seen such a text would find one in each.
    """
    longest = max((row["text"] for row in rows), key=len)
    empty_share = fmean(without_absent(extraction.fields(row)) is None for row in rows)
    if empty_share < _EMPTY_SHARE or len(longest) > MAX_INPUT_CHARACTERS:
        return None
    return max(_FEWEST_TEXT_TOKENS, 2 * len(spec.tokenize(longest)))


def _with_braces(spec: ModelSpec) -> ModelSpec:
    """T5's vocabulary has none."""
    if not (lacking := [mark for mark in "{}" if mark not in spec.detokenize(spec.tokenize(mark))]):
        return spec
    known = len(spec.tokenizer)
    spec.tokenizer.add_tokens([AddedToken(mark, normalized=False) for mark in lacking])
    return replace(spec, new_token_ids=(*spec.new_token_ids, *range(known, len(spec.tokenizer))))


def _find(wanted: Sequence[str], columns: Sequence[str], setting: str) -> list[str]:
    known = {name.casefold(): name for name in columns}
    if absent := [name for name in wanted if name.casefold() not in known]:
        raise UserError(
            f"objective.{setting}: no training row has a value under {absent[0]!r}. "
            f"The other columns are: {listing(columns) or 'none'}."
        )
    return [known[name.casefold()] for name in wanted]


@dataclass(frozen=True)
class _JsonEncoder(PairEncoder):
    extraction: Extraction

    def encode(self, row: Row, *, scoring: bool) -> Encoded[Example]:
        target = self.extraction.target(row)
        pair = clipped({"source": self.extraction.source(row), "target": target}, self.window)
        encoded = super().encode(pair, scoring=scoring)
        if (encoded.truncated or encoded.dropped) and not self.spec.cuts_texts:
            encoded = self._in_windows(row, target, encoded, scoring)
        if encoded.warnings and parsed(self.spec.detokenize(self.spec.tokenize(target))) == json.loads(target):
            encoded = replace(encoded, warnings=())  # Only the spaces between values change.
        return encoded

    def _in_windows(self, row: Row, target: str, cut: Encoded[Example], scoring: bool) -> Encoded[Example]:
        """An example for each window, with the fields that it supports. `cut` is the row as one example."""
        answer = 0 if self.spec.is_encoder_decoder else min(len(self.prompter.target(target)), self.window // 2)
        texts = windows_of(row, self.extraction, self.prompter, self.window - answer)
        if len(texts) <= 1:
            return cut
        fields, schema = json.loads(target), window_schema(self.extraction.schema)
        targets = window_targets(fields, row["text"], texts)
        if without_absent(fields) and not any(targets):
            if not scoring:
                return Encoded([], dropped=NO_PLACE)
            targets = [fields] * len(texts)
        parts = []
        for text, supported in zip(texts, targets, strict=True):
            source = self.extraction.source(row, text)
            target = json.dumps(as_written(supported or {}, schema), ensure_ascii=False)
            parts.append(super().encode({"source": source, "target": target}, scoring=scoring))
        examples = [example for part in parts for example in part.examples]
        return Encoded(examples, any(part.truncated for part in parts), warnings=cut.warnings)


@dataclass(frozen=True)
class _FieldEncoder(Encoder):
    """Checks a row's fields, and has the writer's or the tagger's encoder make its examples."""

    extraction: Extraction
    method: Encoder

    def encode(self, row: Row, *, scoring: bool) -> Encoded[Example]:
        extraction = self.extraction
        if not isinstance(extraction.fields(row), dict):
            return Encoded([], dropped="its fields are not a JSON object")
        fields = json.loads(extraction.target(row))
        if not scoring and extraction.schema_file and (problem := fault(fields, extraction.schema)):
            return Encoded([], dropped=f"the schema refuses its {problem.partition(':')[0][:60]}")
        encoded = self.method.encode(row, scoring=scoring)
        strays = [
            f"{name}: {value}"
            for name, value in leaves(fields)
            if name in extraction.copied and isinstance(value, str) and not is_in_text(value, row["text"])
        ]
        warning = DataWarning("a copied field is not in the text, so the model can never give it", listing(strays))
        return replace(encoded, warnings=[*encoded.warnings, warning]) if strays else encoded

    def show(self, example: Example) -> str:
        return self.method.show(example)

    def review(self, rows: Iterable[Row]) -> str:
        extraction = self.extraction
        own = {name: each for name, each in extraction.schema["properties"].items() if name not in extraction.copied}
        choices = [name for name, each in own.items() if isinstance(each, dict) and _is_choice(each.get("items", each))]
        kinds = {
            "Copied from the text, and never invented": extraction.copied,
            "One of a list": choices,
            "Written by the model": [name for name in own if name not in choices],
            "Context, to be given with each input (objective.context)": extraction.context,
        }
        return " ".join(f"{said}: {listing(names, 50)}." for said, names in kinds.items() if names)

    def describe(self, rows: Iterable[Row]) -> list[str]:
        return [f"Schema: {json.dumps(self.extraction.schema, ensure_ascii=False)[:2000]}"]


@dataclass(frozen=True, kw_only=True)
class _FieldEvaluator(MatchEvaluator):
    extraction: Extraction
    names: tuple[str, ...] = OF_TOKENS

    f1 = "field_f1"
    kind = "field"

    def cases(self, rows: Iterable[Row]) -> list[Case]:
        return [Case(row, self.extraction.source(row), [self.extraction.target(row)]) for row in rows]

    def shots(self, row: Row) -> Iterator[Shot]:
        yield Shot(self.extraction.source(row), self.extraction.target(row))

    def baselines(self, inputs: BaselineInputs, cases: Sequence[Case]) -> list[Baseline]:
        """The empty answer's F1 is always 0, and yet it may be wholly right more often than the model."""
        judged_by = None if self.primary else "exact_match"
        return [Baseline("empty", "the empty answer is {} for every text", ["{}"] * len(cases), judged_by)]

    def items(self, output: str) -> Items:
        found = leaves(without_absent(fields) if isinstance(fields := parsed(output), dict) else None)
        return Counter(Item(name, _as_compared(value)) for name, value in found)

    def measure(self, names: Sequence[str], cases: Sequence[Case], outputs: Sequence[str]) -> Mapping[str, Measured]:
        measured = dict(super().measure([name for name in names if name != "valid"], cases, outputs))
        if "valid" in names:
            measured["valid"] = fmean(not fault(parsed(output), self.extraction.schema) for output in outputs)
        return measured


def _is_choice(schema: Mapping[str, Any]) -> bool:
    return any("enum" in each or each.get("type") == "boolean" for each in alternatives(schema))


def _as_compared(value: object) -> str:
    if isinstance(value, str):
        return " ".join(value.split())
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value)
