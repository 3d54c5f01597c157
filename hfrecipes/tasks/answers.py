"""How to ask another model for a row's answer, and how its reply becomes a cell of the row, if it is valid."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hfrecipes.data.declared import declared_labels
from hfrecipes.data.labels import as_stored
from hfrecipes.data.spec import Label, Row
from hfrecipes.errors import UserError
from hfrecipes.generate.batches import describe_input
from hfrecipes.generate.checker import Checker
from hfrecipes.language.schemas import fault, is_in_text, leaves, read_schema, without_absent
from hfrecipes.modeling.conversation import uses_tools
from hfrecipes.modeling.prompts import Shot, shot_turns
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.recipe.spec import Recipe
from hfrecipes.tasks import label_map
from hfrecipes.tasks.objective import objective_of

Messages = list[dict[str, str]]

_FENCE = re.compile(r"```(?:json)?(.*?)```", re.DOTALL)


class Rejected(Exception):
    """Why an answer is not learned. Answers are counted by these words, so they quote nothing."""


@dataclass(frozen=True)
class AnswerForm:
    """For a recipe that writes text. Rows are mapped ones, and an output is what the run's own model would give."""

    recipe: Recipe
    spec: ModelSpec | None
    """A model that knows the labels, the schema or the wording, if there is one yet."""
    column: str

    def instruction(self, row: Row) -> str:
        lines = ["Reply with the text that is asked for, and nothing else."]
        if self.recipe.data.facts:
            lines.append("Describe the facts. State each of them, and add none.")
        if row.get("source", self.question(row)) != self.question(row):
            lines.append(f"The last message stands for this request: {row['source']}")
        return "\n".join(lines)

    def question(self, row: Row) -> str:
        """The input as it is typed, which is what `hfrecipes serve` takes."""
        return describe_input(row, self.recipe.data)

    def messages(self, row: Row, shots: Sequence[Shot]) -> Messages:
        system = {"role": "system", "content": self.instruction(row)}
        return [system, *shot_turns(shots), {"role": "user", "content": self.question(row)}]

    def read(self, reply: str, row: Row) -> str:
        """The output that a reply stands for."""
        if not reply:
            raise Rejected("it is empty")
        return reply

    def cell(self, output: str, row: Row) -> Any:
        return output

    def checked(self, reply: str, row: Row) -> str:
        """The output, if it passes all that the recipe asks of one."""
        objective, output = objective_of(self.recipe), self.read(reply, row)
        if objective.output_faults(output, row, self.spec):
            raise Rejected("it breaks the recipe's constraint or facts")
        if objective.checker and (failed := Checker(objective.checker).fault(output, row)):
            raise Rejected(failed)
        return output


class _Replies(AnswerForm):
    def messages(self, row: Row, shots: Sequence[Shot]) -> Messages:
        if uses_tools(row[self.column]):
            raise UserError(f"{row['_place']} has tools, and a teacher answers only conversations that have none.")
        return [{"role": turn["role"], "content": turn["content"]} for turn in row[self.column]]

    def cell(self, output: str, row: Row) -> Any:
        return [*row["_cells"][self.column], {"role": "assistant", "content": output}]


class _Number(AnswerForm):
    def instruction(self, row: Row) -> str:
        return "Rate the text on the scale of the examples. Reply with the number alone."

    def read(self, reply: str, row: Row) -> str:
        if label_map.as_quantity(reply) is None:
            raise Rejected("it is no number")
        return reply


@dataclass(frozen=True)
class _Labels(AnswerForm):
    labels: Sequence[Label]

    @property
    def takes_several(self) -> bool:
        return bool(self.spec and label_map.is_multilabel(self.spec.config))

    def listed(self) -> str:
        return "\n".join(": ".join(filter(None, [label.name, label.description])) for label in self.labels)

    def instruction(self, row: Row) -> str:
        wanted = "all labels that fit, with commas between, or none" if self.takes_several else "the label that fits"
        return f"Classify the text. Reply with {wanted}, and nothing else. The labels are:\n{self.listed()}"

    def label(self, written: str) -> str:
        for spelling in (str, _plain):  # The second may not tell all labels apart.
            for label in self.labels:
                if label_map.label_key(spelling(label.name)) == label_map.label_key(spelling(written)):
                    return label.name
        raise Rejected("it is none of the labels")

    def read(self, reply: str, row: Row) -> str:
        if not self.takes_several:
            return self.label(reply)
        written = [each.strip() for each in reply.split(",") if _plain(each).casefold() not in ("", "none")]
        return ", ".join(map(self.label, written))

    def cell(self, output: str, row: Row) -> Any:
        return as_stored(output.split(", ")) if self.takes_several else output


class _Spans(_Labels):
    def instruction(self, row: Row) -> str:
        return (
            'Reply with a JSON list of the spans in the text, each as {"label": "…", "text": "…"} with its exact '
            f"words, or with [] if there is none. The labels are:\n{self.listed()}"
        )

    def read(self, reply: str, row: Row) -> str:
        text, spans = row["text"], list[dict[str, Any]]()
        for given in _parsed(reply, list):
            if not (isinstance(given, dict) and isinstance(words := given.get("text"), str) and words.strip()):
                raise Rejected("a span has no text")
            # A prompted model cannot count characters, so its offset only chooses among the places of its words.
            starts = [match.start() for match in re.finditer(re.escape(words), text)]
            starts = [at for at in starts if all(at + len(words) <= s["start"] or s["end"] <= at for s in spans)]
            whole = [at for at in starts if is_in_text(words, text[max(0, at - 1) : at + len(words) + 1])]
            start = given["start"] if given.get("start") in starts else next(iter(whole), None)
            if start is None:
                raise Rejected("a span is not in the text")
            label = self.label(str(given.get("label")))
            spans.append({"start": int(start), "end": int(start) + len(words), "label": label, "text": words})
        return json.dumps(sorted(spans, key=lambda span: span["start"]), ensure_ascii=False)

    def cell(self, output: str, row: Row) -> Any:
        return output


@dataclass(frozen=True)
class _Fields(AnswerForm):
    schema: dict[str, Any]
    copied: Sequence[str] = ()
    context: Sequence[str] = ()

    def instruction(self, row: Row) -> str:
        lines = ["Reply with the text's fields as one JSON object. Leave out those that it does not give."]
        lines.append(f"The schema is: {json.dumps(self.schema, ensure_ascii=False)}")
        if self.copied:
            lines.append(f"Copy these from the text exactly: {', '.join(self.copied)}")
        for name, value in row.get("other_columns", {}).items():
            if name.casefold() in map(str.casefold, self.context):
                lines.append(f"The last text has {name}: {value}")
        return "\n".join(lines)

    def question(self, row: Row) -> str:
        return str(row["text"])

    def read(self, reply: str, row: Row) -> str:
        given = _parsed(reply, dict)
        fields = without_absent(given) or {}
        if fault(given, self.schema) and fault(fields, self.schema):
            raise Rejected("the schema refuses it")
        for name, value in leaves(fields):
            if name in self.copied and isinstance(value, str) and not is_in_text(value, row["text"]):
                raise Rejected("a copied field is not in the text")
        return json.dumps(fields, ensure_ascii=False)


def _plain(label: str) -> str:
    """Less the quotes and the emphasis that a chat model adds, and with spaces for underscores."""
    return label.strip("\"'`*. ").replace("_", " ")


def _parsed(reply: str, kind: type) -> Any:
    fenced = _FENCE.search(reply)
    try:
        value = json.loads(fenced[1] if fenced else reply)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, kind):
        raise Rejected(f"it is no JSON {'list' if kind is list else 'object'}")
    return value


def answer_column(recipe: Recipe) -> str | None:
    """None where a row has no part that answers the rest, as in running text, or has several."""
    data = recipe.data
    if data.is_conversation:
        return data.input_columns[0]
    others = [name for name in (*data.required, *data.annotations) if name not in data.input_columns]
    return others[0] if len(set(others)) == 1 else None


def answer_form(recipe: Recipe, spec: ModelSpec | None) -> AnswerForm:
    column, declared = answer_column(recipe), declared_labels(recipe.data)
    assert column
    if column == "fields":
        if spec and hasattr(spec.config, "extraction"):
            kept = json.loads(spec.config.extraction)
            return _Fields(recipe, spec, column, kept["schema"], kept["copied"], kept["context"])
        if not (schema_file := getattr(recipe.objective, "schema", None)):
            raise UserError("No row has fields, so the teacher needs a schema. Give objective.schema=FILE.json.")
        return _Fields(recipe, spec, column, read_schema(schema_file))
    if column not in ("label", "spans"):
        return (_Replies if recipe.data.is_conversation else AnswerForm)(recipe, spec, column)
    if spec and label_map.is_regression(spec.config):
        return _Number(recipe, spec, column)
    names = list(spec.config.id2label.values()) if spec else [label.name for label in declared]
    descriptions = {label_map.label_key(label.name): label.description for label in declared}
    if column == "spans":
        names = list(dict.fromkeys(re.sub("^[BI]-", "", name) for name in names if name != "O"))
    elif declared:  # A teacher may know others too.
        names = [name for name in names if label_map.label_key(name) in descriptions]
    if not names:
        raise UserError("No row has a label that the teacher could give. Name the labels with --labels a,b,c.")
    labels = [Label(name, descriptions.get(label_map.label_key(name), "")) for name in names]
    return (_Spans if column == "spans" else _Labels)(recipe, spec, column, labels)
