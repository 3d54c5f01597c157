"""Extraction by a token classifier: which fields it can give, and their examples."""

import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from hfrecipes.compute.batch import UNSCORED, to_device
from hfrecipes.compute.probes import probing
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.generate.engine import batched
from hfrecipes.generate.predictor import Usage
from hfrecipes.language.lexicon import is_ordinary_phrase
from hfrecipes.language.schemas import (
    MOSTLY_COPIED,
    REMARKS,
    Schema,
    alternatives,
    fault,
    is_in_text,
    leaves,
    starts_in,
)
from hfrecipes.limits import MAX_INPUT_CHARACTERS
from hfrecipes.modeling.loading import last_layer
from hfrecipes.tasks.encoding import Encoded, Example, text_field
from hfrecipes.tasks.extract.decoding import Field, FieldDecoder, spans_by_window
from hfrecipes.tasks.extract.fields import NO_PLACE, Extraction, FieldTask
from hfrecipes.tasks.linear import Linear, fit_linear
from hfrecipes.tasks.tag.decoding import NoRoom, Span
from hfrecipes.tasks.tag.task import COUNTED, Tagger
from hfrecipes.tasks.vectors import Matrix
from hfrecipes.tasks.windows import TOO_LONG_TO_READ

_FITTED_TOKENS = 20_000
_C = 300.0
"""A weak penalty: a field's name has nearly the same vector whatever the text says."""

_USAGE = """\
from transformers import pipeline

tag = pipeline("token-classification", model=name, aggregation_strategy="first")
lead = {lead!r}  # The names of any choices, whose tags are their values, and any context.
print(tag(lead + "Maria flew to Lisbon on Monday."))
"""


class NeedsWriter(UserError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"This model can only tag, and {reason}. Use --model HuggingFaceTB/SmolLM2-135M.")
        self.reason = reason


def tagged_fields(extraction: Extraction) -> list[Field]:
    """Whatever values they are given, the schema accepts them."""
    return list(_members(extraction.schema, [], extraction))


def _members(schema: Schema, path: list[str], extraction: Extraction) -> Iterator[Field]:
    required = schema.get("required", ())
    restricts = schema.keys() - REMARKS - {"properties", "required", "additionalProperties"}
    if restricts or (path and required) or not set(required) <= schema["properties"].keys():
        raise NeedsWriter(f"the schema ties the fields of {'.'.join(path) or 'the answer'} together")
    for key, own in schema["properties"].items():
        name, is_required = ".".join([*path, key]), key in required
        options = [each for each in alternatives(own) if each.get("type") != "null"] if isinstance(own, dict) else []
        part: Schema = options[0] if len(options) == 1 else {"not": {}}
        if "properties" in part and not is_required:
            yield from _members(part, [*path, key], extraction)
            continue
        choices = [False, True] if part.get("type") == "boolean" else part.get("enum", [])
        choices = [each for each in choices if each not in (None, "") and not fault(each, own)]
        is_list = part.get("type") == "array" and part.keys() <= REMARKS | {"items"}
        if not choices and not (name in extraction.copied and _is_any_text(part.get("items") if is_list else part)):
            raise NeedsWriter(f"the field {name} is neither a choice nor just a stretch of the text")
        if not extraction.schema_file and not all(map(is_ordinary_phrase, part.get("enum", ()))):
            reason = f"the choices of {name} may be names, which a tagger's labels would give away"
            raise NeedsWriter(f"{reason} (if they may ship, list them in objective.schema)")
        if not is_required:
            yield Field([*path, key], choices, is_list, "omit")
        elif not fault(None, own):
            yield Field([*path, key], choices, is_list, "null")
        else:
            yield Field([*path, key], choices, is_list, "empty" if is_list else "guess")


def _is_any_text(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.keys() <= REMARKS and schema.get("type", "string") == "string"


def span_tags(fields: Sequence[Field]) -> list[str]:
    return ["O", *(f"{mark}-{field.name}" for field in fields if not field.choices for mark in "BI")]


def all_tags(fields: Sequence[Field]) -> list[str]:
    return span_tags(fields) + [field.choice_tag(choice) for field in fields for choice in field.choices]


def _copies(values: Any, fields: Sequence[Field]) -> list[tuple[str, str]]:
    names = {field.name for field in fields if not field.choices}
    return [(name, value) for name, value in leaves(values) if name in names and isinstance(value, str)]


def _spans(text: str, copies: Sequence[tuple[str, str]]) -> list[Span]:
    """Each value wherever it stands. Longer ones go first, so the 4 of "at 4 pm" is not that of "a table for 4"."""
    spans, taken = [], set[int]()
    for name, value in sorted(copies, key=lambda pair: -len(pair[1])):
        for start in starts_in(value, text):
            characters = range(start, start + len(value))
            if taken.isdisjoint(characters):
                taken.update(characters)
                spans.append(Span(start, characters.stop, name))
    return spans


def check_taggable(extraction: Extraction, rows: Sequence[Row]) -> list[Field]:
    """A word has one tag, and a list gets each value once, which may lose a few values."""
    fields, seen, tagged = tagged_fields(extraction), Counter[str](), Counter[str]()
    for row in rows:
        text = row["text"][:MAX_INPUT_CHARACTERS]
        copies = _copies(json.loads(extraction.target(row)), fields)
        seen.update(name for name, value in copies if is_in_text(value, text))
        tagged.update(name for name, _ in {(label, text[start:end]) for start, end, label, _ in _spans(text, copies)})
    for name, count in seen.items():
        if tagged[name] < MOSTLY_COPIED * count:
            raise NeedsWriter(f"the values of {name} repeat, or lie inside others")
    return fields


@dataclass
class FieldTagger(FieldTask, Tagger):
    fields: list[Field]

    @cached_property
    def decoder(self) -> FieldDecoder:
        return FieldDecoder(
            tags=span_tags(self.fields),
            wrapping=self.spec.wrapping,
            window=self.window,
            fields=self.fields,
            context=list(self.extraction.context),
            text_tokens=self.extraction.text_tokens,
        )

    def start(self, model: PreTrainedModel, examples: Iterable[Example]) -> None:
        """The choices' tags are fitted on the frozen model, or would take hundreds of steps. Spans gain nothing so."""
        some = list(itertools.islice(examples, COUNTED))
        super().start(model, some)
        first = len(span_tags(self.fields))
        if not self.spec.new_head or first == self.spec.config.num_labels:
            return
        vectors, tags = self._head_inputs(model, some)
        fitted = fit_linear(vectors, np.where(tags < first, 0, tags), self.spec.config.num_labels, c=_C)
        head, choices = Linear.of(model), Linear(fitted.weight - fitted.weight[0], fitted.bias - fitted.bias[0])
        choices = choices.softened(model)
        head.weight[first:], head.bias[first:] = choices.weight[first:], choices.bias[first:]
        head.put_into(model)

    def _head_inputs(self, model: PreTrainedModel, examples: Sequence[Example]) -> tuple[Matrix, np.ndarray]:
        """What the last layer reads at each place that has a tag, and those tags."""
        count = 1 + int(np.sum(np.cumsum([len(example.input_ids) for example in examples]) < _FITTED_TOKENS))
        states, vectors, tags = list[torch.Tensor](), [], []
        with probing(model), last_layer(model).register_forward_pre_hook(lambda _, given: states.append(given[0])):
            for some in batched(sorted(examples[:count], key=lambda example: len(example.input_ids)), 16):
                batch = to_device(self.collate(some), model.device)
                labels = batch.pop("labels")
                model(**batch)
                vectors.append(states.pop()[labels != UNSCORED].float())
                tags.append(labels[labels != UNSCORED])
        return torch.cat(vectors).cpu().numpy(), torch.cat(tags).cpu().numpy()

    def encode_fields(self, row: Row, fields: dict[str, Any], scoring: bool) -> Encoded[Example]:
        if len(text_field(row, "text")) > MAX_INPUT_CHARACTERS:
            return Encoded([], dropped=TOO_LONG_TO_READ)
        try:
            reading = self.read(row)
        except NoRoom as error:
            return Encoded([], dropped=str(error))
        spans, by_name = _spans(reading.text, _copies(fields, self.fields)), dict(leaves(fields))
        chosen = [field for field in self.fields if field.choices]
        tags = [field.choice_tag(by_name[field.name]) if field.name in by_name else "O" for field in chosen]
        if not spans and len(reading.windows) > 1 and set(tags) - {"O"} and not scoring:
            return Encoded([], dropped=NO_PLACE)
        # In a long text, a choice goes with the values that stand in it.
        counts = spans_by_window(reading, spans)
        choices = [tags if count or not any(counts) else ["O"] * len(tags) for count in counts]
        return self.tagged(reading, spans, choices)

    def usage(self, made_up_row: Callable[[Row], Row]) -> Usage:
        lines = [f"{field.name}?\n" for field in self.fields if field.choices]
        lines += [f"{name}: …\n" for name in self.extraction.context]
        return Usage("token-classification", _USAGE.format(lead="".join(lines)))
