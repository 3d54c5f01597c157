"""Turn a text into JSON fields that a schema accepts."""

import itertools
import json
import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any

from transformers import AddedToken

from hfrecipes.data.columns import is_row_number
from hfrecipes.data.records import listing
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.generate.json import check_schema, grammar_for
from hfrecipes.language.schemas import copied_fields, infer_schema, leaves, read_schema, without_absent
from hfrecipes.limits import MAX_INPUT_CHARACTERS
from hfrecipes.modeling.kinds import model_kind
from hfrecipes.modeling.opening import open_model
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.recipe.settings import Settings
from hfrecipes.recipe.spec import Pretrained, Recipe
from hfrecipes.tasks.base import Task
from hfrecipes.tasks.encoding import text_field
from hfrecipes.tasks.evaluator import OF_TOKENS
from hfrecipes.tasks.extract.decoding import Field
from hfrecipes.tasks.extract.fields import Extraction, FieldEvaluator
from hfrecipes.tasks.extract.tagger import FieldTagger, NeedsWriter, all_tags, check_taggable, tagged_fields
from hfrecipes.tasks.extract.writer import FieldWriter
from hfrecipes.tasks.objective import Suggestion, enough_epochs, is_english
from hfrecipes.tasks.seq2seq.task import LEARNED_ROWS, SMALL_T5_RATE, TextToText, small_t5_settings
from hfrecipes.tasks.seq2seq.vocabulary import LONGEST_AT_ONCE, suit_t5
from hfrecipes.tasks.tag.task import has_head, tagger_class, tags_of, with_tags

logger = logging.getLogger("hfrecipes")

MANY_ROWS = 3000
_STEPS = 50
_STEPS_FOR_T5 = 80
_STEPS_FOR_TAGGER = 200
_NARROW = 512
"""An encoder below this width takes a higher rate, and can afford more epochs."""
_EMPTY_SHARE = 0.1
_FEWEST_TEXT_TOKENS = 64
_QUICKER: Settings = {"num_train_epochs": 4, "per_device_train_batch_size": 64, "learning_rate": 7.5e-4}
"""For a narrow tagger, from twice `MANY_ROWS` on. Its steps are too small to keep two cores busy."""
_QUICKER |= {"freeze": 0.0, "dropout": False}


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
    metrics: Sequence[str] = ("field_f1", "exact_match", "valid")

    known_metrics = ("field_f1", "exact_match", "valid", "precision", "recall")
    has_own_guarantee = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.constraint:
            raise UserError("Extract takes no constraint. Its schema is one.")

    @property
    def answer_columns(self) -> Sequence[str]:
        with suppress(UserError):  # A trained model has its schema, so the file may be gone.
            return self.fields or (list(read_schema(self.schema).get("properties", ())) if self.schema else ())
        return ()

    def corpus_text(self, row: Row) -> str:
        return f"{text_field(row, 'text')}\n{json.dumps(row.get('fields'), ensure_ascii=False)}"

    def model_class(self, spec: ModelSpec) -> Any:
        return tagger_class(spec) if _is_tagger(spec) else super().model_class(spec)

    def idle_settings(self, recipe: Recipe) -> dict[str, str]:
        encoders = ("encoder", "multilingual_encoder")
        idle = dict.fromkeys(encoders, "rejection sampling needs a writer") if recipe.rejection_sampling else {}
        return idle | self._with_own_model(recipe, *encoders, "small_model")

    def data_defaults(self, recipe: Recipe, rows: Iterable[Row], named: ModelSpec | None) -> Suggestion | None:
        first = list(itertools.islice(rows, LEARNED_ROWS))
        if named and _is_tagger(named):
            return Suggestion(_tagger_settings(recipe, len(first), named, is_ours=False), "The model is a tagger")
        encoder = self.encoder if is_english(first) else self.multilingual_encoder
        if encoder and not (named or self.idle_settings(recipe)):
            try:
                extraction = self._learned(first)
                _check_lengths(extraction, self._taggable(extraction, first), first)
            except NeedsWriter as error:
                logger.info(f"A model writes all the fields, since {error.reason}.")
            else:
                settings = _tagger_settings(recipe, len(first), open_model(Pretrained(encoder)), is_ours=True)
                return Suggestion({"model.name": encoder, **settings}, "Every field is copied or a choice")
        return self._writer_defaults(recipe, first, named)

    def _taggable(self, extraction: Extraction, rows: Sequence[Row]) -> list[Field]:
        if self.generation or not self.constrained or self.copy_weight != 1:
            raise NeedsWriter("objective.generation, objective.constrained and objective.copy_weight are for a writer")
        return check_taggable(extraction, rows)

    def _writer_defaults(self, recipe: Recipe, first: Sequence[Row], named: ModelSpec | None) -> Suggestion | None:
        if named and named.name == self.small_model and not recipe.lora:  # It has to learn its braces too.
            return Suggestion(small_t5_settings(recipe, len(first), _STEPS_FOR_T5), "The model is a small T5")
        if named or not self.small_model or recipe.lora or len(first) < MANY_ROWS:
            return enough_epochs(recipe, len(first), _STEPS)
        pairs = [(row["text"], _values(row)) for row in first]
        if "small_model" in self.idle_settings(recipe) or not (is_english(first) and suit_t5(pairs)):
            return None
        settings = {"model.name": self.small_model, "learning_rate": SMALL_T5_RATE, "num_train_epochs": 2}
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
        extraction = self._extraction(spec)
        evaluator = FieldEvaluator(names=OF_TOKENS, wanted=self.metric_names, extraction=extraction)
        if not _is_tagger(spec):
            method = {"constrained": self.constrained, **self.generation, "baseline": None}
            return FieldWriter(self, _with_braces(spec), replace(evaluator, method=method), extraction)
        fields = tagged_fields(extraction)
        if all_tags(fields) != tags_of(spec):
            raise UserError(f"{spec.name} has not been trained to tag these fields. Train it with this schema.")
        evaluator = replace(evaluator, names=("loss", "accuracy"), method={"unit": "words"})
        return FieldTagger(self, spec, evaluator, extraction, fields)


def _values(row: Row) -> str:
    """Any other column may be a field."""
    return " ".join(f"{name} {value}" for name, value in leaves([row.get("fields"), row.get("other_columns")]))


def _is_tagger(spec: ModelSpec) -> bool:
    return model_kind(spec) == "masked"


def _tagger_settings(recipe: Recipe, rows: int, spec: ModelSpec, *, is_ours: bool) -> Settings:
    """Larger batches are only for an encoder that the recipe chose, whose memory is known."""
    is_narrow = spec.config.get_text_config().hidden_size < _NARROW
    rate, epochs = (3e-4, 5) if is_narrow else (5e-5, 3)
    if enough := enough_epochs(recipe, rows, _STEPS_FOR_TAGGER):
        epochs = max(epochs, enough.settings["num_train_epochs"])
    settings: Settings = {"num_train_epochs": epochs} | ({} if recipe.lora else {"learning_rate": rate})
    if is_ours and rows >= MANY_ROWS:
        settings["per_device_train_batch_size"] = 32
    if is_ours and rows >= 2 * MANY_ROWS and is_narrow and not (recipe.pruning or recipe.lora):
        settings |= _QUICKER
    return settings


def _check_lengths(extraction: Extraction, fields: Sequence[Field], rows: Sequence[Row]) -> None:
    """A span is found in any window. A choice may rest on any part of the text, and a writer reads more at once."""
    whole = any(field.choices for field in fields)
    if fmean(len(extraction.source(row, None if whole else "")) > LONGEST_AT_ONCE for row in rows) > 0.01:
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
