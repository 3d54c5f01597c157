"""What the writer and the tagger of fields share: a row's fields, their checks, and how answers are judged."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from hfrecipes.data.records import TrainedColumns, listing
from hfrecipes.data.spec import Row
from hfrecipes.data.versions import Since
from hfrecipes.language.schemas import alternatives, as_written, fault, is_in_text, leaves, without_absent
from hfrecipes.metrics.stats import Measured
from hfrecipes.modeling.prompts import Shot
from hfrecipes.tasks.base import Task
from hfrecipes.tasks.encoding import DataWarning, Encoded, Example, text_field
from hfrecipes.tasks.evaluator import Baseline, BaselineInputs, Case
from hfrecipes.tasks.matching import Item, Items, MatchEvaluator

NO_PLACE = (
    "its text is longer than the window, and none of its values stands in it to show which part has them "
    "(raise objective.max_length)"
)


@dataclass(frozen=True)
class Extraction:
    """What a model's config keeps of the job."""

    schema: dict[str, Any]
    schema_file: str | None = None
    copied: Sequence[str] = ()
    context: Sequence[str] = ()
    columns: Sequence[str] = ()
    """Those that hold the fields, if no one column has them all."""
    withheld: Sequence[str] = ()
    """The fields whose choices stayed in the run that the model was shipped from."""
    text_tokens: int | None = None
    """The most tokens of text in a window, where the model is to read less at once than fits."""

    def source(self, row: Row, text: str | None = None) -> str:
        others = other_columns(row)
        lines = [f"{name}: {others[name.casefold()]}" for name in self.context if name.casefold() in others]
        return "\n".join([*lines, (text_field(row, "text") if text is None else text).strip()])

    def fields(self, row: Row) -> Any:
        if "fields" in row and not self.columns:
            return {} if row["fields"] is None else row["fields"]
        others, names = other_columns(row), self.columns or self.schema.get("properties", ())
        return row.get("fields") or {name: others.get(name.casefold()) for name in names}

    def target(self, row: Row) -> str:
        return json.dumps(as_written(self.fields(row), self.schema), ensure_ascii=False)


def other_columns(row: Row) -> dict[str, str]:
    return {name.casefold(): value for name, value in (row.get("other_columns") or {}).items()}


def parsed(output: str) -> Any:
    """None where it is no JSON."""
    try:
        return json.loads(output)
    except (ValueError, RecursionError):
        return None


@dataclass
class FieldTask(Task):
    extraction: Extraction

    @property
    def output_fields(self) -> Sequence[str]:
        return list(self.extraction.schema["properties"])

    @property
    def trained_columns(self) -> TrainedColumns:
        return TrainedColumns(used=self.extraction.context, unused=self.extraction.columns)

    def encode_fields(self, row: Row, fields: dict[str, Any], scoring: bool) -> Encoded[Example]:
        """The examples of a row whose fields have been checked."""
        raise NotImplementedError

    def encode(self, row: Row, *, scoring: bool) -> Encoded[Example]:
        extraction = self.extraction
        if not isinstance(extraction.fields(row), dict):
            return Encoded([], dropped="its fields are not a JSON object")
        fields = json.loads(extraction.target(row))
        exact = self.spec.reading >= Since.EXACT_SCHEMAS
        if not scoring and extraction.schema_file and (problem := fault(fields, extraction.schema, exact)):
            return Encoded([], dropped=f"the schema refuses its {problem.partition(':')[0][:60]}")
        encoded = self.encode_fields(row, fields, scoring)
        strays = [
            f"{name}: {value}"
            for name, value in leaves(fields)
            if name in extraction.copied and isinstance(value, str) and not is_in_text(value, row["text"])
        ]
        warning = DataWarning("a copied field is not in the text, so the model can never give it", listing(strays))
        return replace(encoded, warnings=[*encoded.warnings, warning]) if strays else encoded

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
class FieldEvaluator(MatchEvaluator):
    extraction: Extraction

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
