"""Mark spans of a text, such as names, each with a label."""

import bisect
import inspect
import itertools
import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForTokenClassification, PreTrainedModel
from transformers.models.auto import modeling_auto as auto

from hfrecipes.compute.batch import UNSCORED
from hfrecipes.data.records import listing
from hfrecipes.data.spans import joined_tokens
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.generate.engine import Engine, batched
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.generate.predictor import Prediction, Usage, least_confidence, refused
from hfrecipes.language import pieces
from hfrecipes.language.pieces import piece_places, pieces_of
from hfrecipes.limits import MAX_INPUT_CHARACTERS, MAX_SPAN_LABELS
from hfrecipes.metrics.classification import Calibration
from hfrecipes.modeling.kinds import unfitting
from hfrecipes.modeling.loading import last_layer
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.recipe.settings import Settings
from hfrecipes.recipe.spec import Recipe
from hfrecipes.tasks import windows
from hfrecipes.tasks.base import Task
from hfrecipes.tasks.encoding import DataWarning, Encoded, Example, text_field
from hfrecipes.tasks.evaluator import Baseline, BaselineInputs, Case
from hfrecipes.tasks.label_map import label_key, name_labels
from hfrecipes.tasks.matching import Item, Items, MatchEvaluator
from hfrecipes.tasks.objective import Objective, Suggestion, enough_epochs, is_english
from hfrecipes.tasks.tag.decoding import NoRoom, Reading, Span, SpanDecoder, Word, words_of
from hfrecipes.tasks.windows import TOO_LONG_TO_READ

INSIDE_WORDS = 0.02
"""Where more of the training spans than this start or end inside a word, each token gets its own tag."""
_STEPS = 120
"""A new head marks little for its first few dozen."""
_SHALLOW_LAYERS, _SHALLOW_RATE = 12, 3e-4
COUNTED = 2000
_DICTIONARY_ROWS = 50_000
_LONGEST_ENTRY = 20
"""In pieces."""
_WINDOWS_A_PASS = 16
_OVERLAPS = "spans overlap, and only the longest is learned"
_CUTS_A_WORD = "a span starts or ends inside a word or a token, and is widened to it"

_USAGE = """\
from transformers import pipeline

tag = pipeline("token-classification", model=name, aggregation_strategy="first")
print(tag("Maria flew to Lisbon on Monday."))
"""

_ONNX_USAGE = """\
# ONNX export

`decode.py` reads a text of any length and decodes as `hfrecipes generate` does. It needs numpy and regex.

```python
import onnxruntime
from transformers import AutoTokenizer

from decode import DECODER

tokenizer = AutoTokenizer.from_pretrained(".", split_special_tokens=True)
session = onnxruntime.InferenceSession("model.onnx")


def logits(ids):
    inputs = {{"input_ids": [ids], "attention_mask": [[1] * len(ids)], "token_type_ids": [[0] * len(ids)]}}
    return session.run(None, {{each.name: inputs[each.name] for each in session.get_inputs()}})[0][0]


def answer(text, context):
    reading = DECODER.read(text, tokenizer, context)
    return DECODER.decode(reading, [logits(ids) for ids in reading.inputs])


print(answer("Maria flew to Lisbon on Monday.", {context!r}))
```
"""


@dataclass(frozen=True, kw_only=True)
class Tag(Objective):
    """Reads the fields `text` and `spans`, a list of dicts with `start`, `end` and `label`."""

    multilingual_encoder: str | None = None
    """A model to start from where the texts are not English."""

    def data_defaults(self, recipe: Recipe, rows: Iterable[Row], named: ModelSpec | None) -> Suggestion | None:
        first = list(itertools.islice(rows, _STEPS * 100))
        epochs = enough_epochs(recipe, len(first), _STEPS)
        if named or not self.multilingual_encoder or is_english(first):
            return epochs
        settings = {"model.name": self.multilingual_encoder} | (epochs.settings if epochs else {})
        return Suggestion(settings, "The rows are not English sentences" + (" and few" if epochs else ""))

    def short_run_defaults(self, spec: ModelSpec, rate: float) -> Settings:
        is_shallow = getattr(spec.config, "num_hidden_layers", math.inf) <= _SHALLOW_LAYERS
        return {"freeze": 0.5, "dropout": False, "learning_rate": max(2 * rate, _SHALLOW_RATE if is_shallow else 0)}

    def model_class(self, spec: ModelSpec) -> Any:
        return tagger_class(spec)

    def update_config(self, spec: ModelSpec, rows: Iterable[Row]) -> ModelSpec:
        labels, inside, config = Counter[str](), 0, spec.config
        for row in rows:
            if spans := spans_of(row):
                borders = {0, *(end for _, end in piece_places(row["text"][:MAX_INPUT_CHARACTERS]))}
                labels.update(span.label for span in spans)
                inside += sum(not {span.start, span.end} <= borders for span in spans)
        if not 1 <= len(labels) <= MAX_SPAN_LABELS:
            raise UserError(
                f"The training rows' spans have {len(labels):,} labels, and it takes 1 to {MAX_SPAN_LABELS:,}. "
                "Check data.columns.spans."
            )
        tags = ["O", *(f"{mark}-{label}" for label in sorted(labels) for mark in "BI")]
        config.tags_each_token = inside > INSIDE_WORDS * labels.total()
        return with_tags(spec, tags, keep=has_head(spec) and set(tags) <= set(config.id2label.values()))

    def build_task(self, spec: ModelSpec) -> Task:
        self.model_class(spec)  # A model of the wrong kind is told that first.
        if not (spec.new_head or has_head(spec)):
            raise UserError(f"{spec.name} has no tags yet. Train it with `hfrecipes run tag`.")
        kinds = sorted({tag[2:] for tag in spec.config.id2label.values() if tag.startswith("B-")})
        labels = {label_key(tag[2:]): tag[2:] for tag in spec.config.label2id if tag != "O"}
        return _SpanTagger(self, spec, _SpanEvaluator(labels=labels, kinds=kinds, method={"unit": "words"}))


def tagger_class(spec: ModelSpec) -> Any:
    if spec.config.model_type not in auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES:
        raise unfitting(spec, "needs one that can tag tokens", "FacebookAI/roberta-base")
    if not spec.tokenizer.is_fast:
        raise UserError(f"The tokenizer of {spec.name} does not say where its tokens lie. Choose another --model.")
    return AutoModelForTokenClassification


def has_head(spec: ModelSpec) -> bool:
    return any(name.endswith("ForTokenClassification") for name in spec.config.architectures or ())


def tags_of(spec: ModelSpec) -> list[str]:
    return [spec.config.id2label[at] for at in range(spec.config.num_labels)]


def with_tags(spec: ModelSpec, tags: list[str], *, keep: bool) -> ModelSpec:
    """With a new head for the tags, unless it is to `keep` its own."""
    if not keep:
        name_labels(spec.config, tags)
    spec.config.problem_type = None
    for fitted in ("usual_label", "calibration"):  # They belong to an earlier run.
        vars(spec.config).pop(fitted, None)
    return replace(spec, new_head=not keep)


def align(text: str, words: Sequence[Word], spans: Sequence[Span]) -> tuple[list[str], list[DataWarning]]:
    """A tag for each word. A span whose text the tokenizer drops is left out."""
    starts, ends, tags = [word.start for word in words], [word.end for word in words], ["O"] * len(words)
    faulty: dict[str, list[str]] = {_OVERLAPS: [], _CUTS_A_WORD: []}
    for span in sorted(set(spans), key=lambda span: (span.start - span.end, span)):
        first, last = bisect.bisect_right(ends, span.start), bisect.bisect_left(starts, span.end) - 1
        shown = f'"{text[span.start : span.end]}" ({span.label})'
        if any(tag != "O" for tag in tags[first : last + 1]):
            faulty[_OVERLAPS].append(shown)
            continue
        if first > last or (starts[first], ends[last]) != span[:2]:
            faulty[_CUTS_A_WORD].append(shown)
        for at in range(first, last + 1):
            tags[at] = f"{'I' if at > first else 'B'}-{span.label}"
    return tags, [DataWarning(what, listing(shown)) for what, shown in faulty.items() if shown]


def spans_of(row: Row) -> list[Span]:
    try:
        return [Span(int(each["start"]), int(each["end"]), str(each["label"])) for each in row["spans"] or ()]
    except (KeyError, TypeError, ValueError):
        raise UserError(
            f"The objective reads `spans`, a list of dicts with a start, an end and a label, and "
            f"{row.get('_place', 'the input')} has none. Have the recipe's mapper return it."
        ) from None


def as_output(text: str, spans: Iterable[Span]) -> str:
    return json.dumps([span.as_dict(text) for span in spans], ensure_ascii=False)


class Tagger(Task):
    reads_windows = True
    shown_as = "spans"

    @cached_property
    def decoder(self) -> SpanDecoder:
        spec, each_token = self.spec, getattr(self.spec.config, "tags_each_token", False)
        return SpanDecoder(tags=tags_of(spec), wrapping=spec.wrapping, window=self.window, tags_each_token=each_token)

    def start(self, model: PreTrainedModel, examples: Iterable[Example]) -> None:
        """At each tag's share. From even odds, the body first learns to make every token look like `O`."""
        bias = last_layer(model).bias
        if self.spec.new_head and bias is not None:
            tags = [tag for each in itertools.islice(examples, COUNTED) for tag in each.labels if tag != UNSCORED]
            counts = torch.tensor(tags).bincount(minlength=len(bias)) + 1
            bias.data.copy_((counts / counts.sum()).log())

    def read(self, row: Row) -> Reading:
        text, context = text_field(row, "text"), row.get("other_columns") or {}
        return self.decoder.read(text, self.spec.tokenizer_for(text, *map(str, context.values())), context)

    def tagged(
        self, reading: Reading, spans: Sequence[Span], choices: Sequence[Sequence[str]] = ()
    ) -> Encoded[Example]:
        """An example for each window. `choices` has the tags of each window's markers."""
        tags, warnings = align(reading.text, reading.words, spans)
        by_token = {word.token: tag for word, tag in zip(reading.words, tags, strict=True)}
        known, examples = self.spec.config.label2id, []
        for number, (ids, (read, own)) in enumerate(zip(reading.inputs, reading.windows, strict=True)):
            placed = {reading.first + at - read.start: by_token[at] for at in own if at in by_token}
            if reading.markers:
                placed.update(zip(reading.markers, choices[number], strict=True))
            labels = [UNSCORED] * len(ids)
            for at, tag in placed.items():
                # A label that only scored rows have counts as missed, and the loss takes it for no span.
                labels[at] = known.get(tag, known.get("O", 0))
            if placed:
                examples.append(Example.of(ids, labels))
        return Encoded(examples, dropped="no tokens", warnings=warnings)

    def show(self, example: Example) -> str:
        runs: list[tuple[str, list[int]]] = [("O", [])]
        for token, label in zip(example.input_ids, example.labels, strict=True):
            tag = "" if label == UNSCORED else self.spec.config.id2label[label]
            if token in self.spec.wrapping[1]:
                tag = "O"
            if tag and not tag.startswith("I-") and not tag == runs[-1][0] == "O":
                runs.append((tag, []))
            runs[-1][1].append(token)
        texts = ((tag, self.spec.spell(ids).strip()) for tag, ids in runs if ids)
        return " ".join(text if tag == "O" else f"⟦{text} → {tag.removeprefix('B-')}⟧" for tag, text in texts)

    @property
    def gives_confidence(self) -> bool:
        return True

    def _decoder(self) -> SpanDecoder:
        calibration = Calibration.of(vars(self.spec.config))
        return replace(self.decoder, temperature=calibration.temperature if calibration else 1.0)

    def predict(self, engine: Engine, rows: Sequence[Row], options: GenerationOptions) -> Iterator[list[Prediction]]:
        options.refuse_search("A tagger", samples=False)
        spec, decoder = self.spec, self._decoder()
        least = least_confidence(options, Calibration.of(vars(spec.config)), spec.name)
        readings, refusals = {}, {}
        for at, row in enumerate(rows):
            try:
                readings[at] = self.read(row)
            except NoRoom as error:
                refusals[at] = refused(str(error), options)

        def all_logits() -> Iterator[np.ndarray]:
            examples = (Example.of(ids) for reading in readings.values() for ids in reading.inputs)
            for batch in batched(examples, max(_WINDOWS_A_PASS, len(rows))):
                yield from engine.class_logits(self.collate(batch)).float().numpy()

        logits = all_logits()
        for at, row in enumerate(rows):
            if at in refusals:
                yield refusals[at]
                continue
            reading = readings[at]
            if row.get("tokens") and (joined := joined_tokens(row["tokens"]))[0] == row["text"]:
                # The user's tokens are not cut.
                reading = reading._replace(words=words_of(row["text"], reading.offsets, joined[1]))
            value, confidence, disputed = decoder.decode(reading, list(itertools.islice(logits, len(reading.inputs))))
            prediction = Prediction(
                json.dumps(value, ensure_ascii=False),
                "unsure" if disputed or confidence < least else "ok",
                f"parts of the text disagree on {listing(disputed)}" if disputed else "",
                confidence=confidence,
                fields=value if isinstance(value, dict) else {},
            )
            yield [prediction]

    def usage(self, made_up_row: Callable[[Row], Row]) -> Usage:
        return Usage("token-classification", _USAGE)

    def export_files(self) -> Mapping[str, str]:
        """The decoder's own source, so that the export cannot decode in another way."""
        decoder = self._decoder()
        modules = [inspect.getmodule(each) for each in reversed(type(decoder).__mro__[:-1])]
        parts: list[Any] = [pieces, *modules, windows.Window, windows.overlapping_windows, windows.cut_windows]
        source = re.sub(r"(?m)^from hfrecipes\..*\n", "", "\n\n".join(map(inspect.getsource, parts)))
        return {
            "decode.py": f"from __future__ import annotations\n\n{source}\n\nDECODER = {decoder!r}\n",
            "README.md": _ONNX_USAGE.format(context=dict.fromkeys(self.trained_columns.used, "")),
        }


class _SpanTagger(Tagger):
    evaluator: "_SpanEvaluator"

    def encode(self, row: Row, *, scoring: bool) -> Encoded[Example]:
        if len(text_field(row, "text")) > MAX_INPUT_CHARACTERS:
            return Encoded([], dropped=TOO_LONG_TO_READ)
        return self.tagged(self.read(row), self.evaluator.spans(row))

    def describe(self, rows: Iterable[Row]) -> list[str]:
        labels = Counter(span.label for row in rows for span in spans_of(row))
        return [f"Spans: {listing((f'{label} {count:,}' for label, count in labels.most_common()), 20)}."]


@dataclass(frozen=True, kw_only=True)
class _SpanEvaluator(MatchEvaluator):
    labels: Mapping[str | float, str]
    names: tuple[str, ...] = ("loss", "accuracy")
    wanted: Sequence[str] = ("f1", "precision", "recall")

    f1 = "f1"
    kind = "label"

    def spans(self, row: Row) -> list[Span]:
        """With the model's labels, which a file of scored rows may spell in another case."""
        return [span._replace(label=self.labels.get(label_key(span.label), span.label)) for span in spans_of(row)]

    def cases(self, rows: Iterable[Row]) -> list[Case]:
        return [Case(row, row["text"], [as_output(row["text"], sorted(set(self.spans(row))))]) for row in rows]

    def items(self, output: str) -> Items:
        spans = json.loads(output or "[]")
        return Counter(Item(each["label"], each["text"], (each["start"], each["end"])) for each in spans)

    def picks_checkpoint(self, examples: int) -> bool:
        return True

    def baselines(self, inputs: BaselineInputs, cases: Sequence[Case]) -> list[Baseline]:
        rows = list(itertools.islice(inputs.train(), _DICTIONARY_ROWS))
        marked: dict[str, Counter[str]] = defaultdict(Counter)
        for row in rows:
            for span in spans_of(row):
                marked[row["text"][span.start : span.end].casefold()][span.label] += 1
        entries = {words: labels.most_common(1)[0][0] for words, labels in marked.items()}
        seen = Counter(row["text"][a:b].casefold() for row in rows for a, b, *_ in _look_up(row["text"], entries))
        entries = {words: label for words, label in entries.items() if 2 * marked[words].total() >= seen[words]}
        outputs = [as_output(case.question, _look_up(case.question, entries)) for case in cases]
        explanation = "the dictionary is the training spans, looked up wherever they stand, if they were mostly marked"
        return [Baseline("dictionary", explanation, outputs)]


def _look_up(text: str, entries: dict[str, str]) -> Iterator[Span]:
    """The longest entry at each place, from the left."""
    borders, done = [0, *itertools.accumulate(map(len, pieces_of(text)))], 0
    for at, start in enumerate(borders):
        for end in reversed(borders[at + 1 : at + 1 + _LONGEST_ENTRY]) if start >= done else ():
            if label := entries.get(text[start:end].casefold()):
                yield Span(start, done := end, label)
                break
