"""Mark spans of a text, such as names, each with a label."""

import bisect
import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from transformers import AutoModelForTokenClassification
from transformers.models.auto import modeling_auto as auto

from hfrecipes.compute.batch import UNSCORED
from hfrecipes.data.records import listing
from hfrecipes.data.spans import joined_tokens
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.generate.engine import Engine, batched
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.generate.predictor import Prediction, Predictor, Usage
from hfrecipes.language.pieces import piece_places, pieces_of
from hfrecipes.limits import MAX_INPUT_CHARACTERS, MAX_SPAN_LABELS
from hfrecipes.modeling.kinds import unfitting
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.recipe.spec import Recipe
from hfrecipes.tasks.base import Loader, Task
from hfrecipes.tasks.encoding import DataWarning, Encoded, Encoder, Example, collate, text_field
from hfrecipes.tasks.evaluator import Baseline, BaselineInputs, Case
from hfrecipes.tasks.label_map import label_key, name_labels
from hfrecipes.tasks.matching import Item, Items, MatchEvaluator
from hfrecipes.tasks.objective import Objective, Suggestion, enough_epochs, is_english
from hfrecipes.tasks.windows import TOO_LONG_TO_READ, Window, overlapping_windows

INSIDE_WORDS = 0.02
"""Where more of the training spans than this start or end inside a word, each token gets its own tag."""
_STEPS = 120
"""A new head marks next to nothing for its first few dozen."""
_WINDOWS_A_PASS = 16
_DICTIONARY_ROWS = 50_000
_LONGEST_ENTRY = 20
"""In pieces."""
_OVERLAPS = "spans overlap, and only the longest is learned"
_CUTS_A_WORD = "a span starts or ends inside a word or a token, and is widened to it"

_USAGE = """\
from transformers import pipeline

tag = pipeline("token-classification", model=name, aggregation_strategy="first")
print(tag("Maria flew to Lisbon on Monday."))
"""


class Tagged(NamedTuple):
    start: int
    end: int
    label: str


@dataclass
class Word:
    """What gets one tag, which is that of its first token."""

    start: int
    end: int
    token: int


def words_of(text: str, offsets: Sequence[tuple[int, int]], places: Sequence[tuple[int, int]] | None) -> list[Word]:
    """`offsets` are the tokens', and `places` the words' if they are known. Words that share a token are one."""
    if places is None:
        places = [(start, end) for start, end in piece_places(text) if not text[start:end].isspace()]
    starts, ends, words = [start for start, _ in places], [end for _, end in places], list[Word]()
    for token, (start, end) in enumerate(offsets):
        first, last = bisect.bisect_right(ends, start), bisect.bisect_left(starts, end) - 1
        if first > last or start == end:
            continue  # It is a space.
        if words and starts[first] < words[-1].end:
            words[-1].end = max(words[-1].end, ends[last])
        else:
            words.append(Word(starts[first], ends[last], token))
    return words


def token_places(text: str, offsets: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """Words of one token each, for spans that start or end inside ordinary words."""
    inside = {start for start, _ in offsets if text[start : start + 1].isalnum()}
    places: list[tuple[int, int]] = []
    for start, end in piece_places(text):
        if not text[start:end].isspace():
            cuts = [start, *(at for at in range(start + 1, end) if at in inside), end]
            places += pairwise(cuts)
    return places


def align(text: str, words: Sequence[Word], spans: Sequence[Tagged]) -> tuple[list[str], list[DataWarning]]:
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


def best_spans(words: Sequence[Word], logprobs: np.ndarray, tags: Sequence[str]) -> list[Tagged]:
    """Viterbi's search over (words, tags), in which an inner tag only continues a span of its own label."""
    if not words:
        return []
    labels = [tag[2:] if tag[:2] in ("B-", "I-") else tag for tag in tags]
    # A model that has no B for a label starts its spans with I.
    beginnings = {tag[2:]: at for at, tag in enumerate(tags) if tag.startswith("B-")}
    inner = np.array([at for at, tag in enumerate(tags) if tag.startswith("I-") and tag[2:] in beginnings], int)
    first = np.array([beginnings[labels[at]] for at in inner], int)
    scores, back = logprobs[0].astype(float), []
    scores[inner] = -np.inf
    for row in logprobs[1:]:
        # An inner tag follows its own B or itself, and any other the best tag so far: no table of all pairs is needed.
        previous = np.full(len(tags), scores.argmax())
        previous[inner] = np.where(scores[first] >= scores[inner], first, inner)
        back.append(previous)
        scores = scores[previous] + row
    path = [int(scores.argmax())]
    for pointers in reversed(back):
        path.append(int(pointers[path[-1]]))
    spans, before = list[Tagged](), None
    for word, at in zip(words, reversed(path), strict=True):
        if tags[at] != "O" and labels[at] == before and not tags[at].startswith("B-"):
            spans[-1] = spans[-1]._replace(end=word.end)
        elif tags[at] != "O":
            spans.append(Tagged(word.start, word.end, labels[at]))
        before = labels[at]
    return spans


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

    def model_class(self, spec: ModelSpec) -> Any:
        if spec.config.model_type not in auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES:
            raise unfitting(spec, "needs one that can tag tokens", "FacebookAI/roberta-base")
        if not spec.tokenizer.is_fast:
            raise UserError(f"The tokenizer of {spec.name} does not say where its tokens lie. Choose another --model.")
        return AutoModelForTokenClassification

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
        if not (keep := _has_head(spec) and set(tags) <= set(config.id2label.values())):
            name_labels(config, tags)
        config.tags_each_token, config.problem_type = inside > INSIDE_WORDS * labels.total(), None
        vars(config).pop("usual_label", None)
        return replace(spec, new_head=not keep)

    def build_task(self, spec: ModelSpec) -> Task:
        loader, encoder = Loader(spec, self.model_class(spec)), _SpanEncoder(spec, self.window(spec))
        if not (spec.new_head or _has_head(spec)):
            raise UserError(f"{spec.name} has no tags yet. Train it with `hfrecipes run tag`.")
        kinds = sorted({tag[2:] for tag in spec.config.id2label.values() if tag.startswith("B-")})
        evaluator = _SpanEvaluator(encoder=encoder, kinds=kinds, method={"unit": "words"})
        return Task(loader, encoder, self.build_loss, _Tagger(encoder), evaluator)


def _has_head(spec: ModelSpec) -> bool:
    return any(name.endswith("ForTokenClassification") for name in spec.config.architectures or ())


def spans_of(row: Row) -> list[Tagged]:
    try:
        return [Tagged(int(each["start"]), int(each["end"]), str(each["label"])) for each in row["spans"] or ()]
    except (KeyError, TypeError, ValueError):
        raise UserError(
            f"The objective reads `spans`, a list of dicts with a start, an end and a label, and "
            f"{row.get('_place', 'the input')} has none. Have the recipe's mapper return it."
        ) from None


def as_output(text: str, spans: Iterable[Tagged]) -> str:
    return json.dumps([each._asdict() | {"text": text[each.start : each.end]} for each in spans], ensure_ascii=False)


class _Reading(NamedTuple):
    ids: list[int]
    offsets: list[tuple[int, int]]
    words: list[Word]
    windows: list[Window]


class _SpanEncoder(Encoder):
    @cached_property
    def _labels(self) -> dict[str | float, str]:
        return {label_key(tag[2:]): tag[2:] for tag in self.spec.config.label2id if tag != "O"}

    def spans(self, row: Row) -> list[Tagged]:
        """With the model's labels, which a file of scored rows may spell in another case."""
        return [span._replace(label=self._labels.get(label_key(span.label), span.label)) for span in spans_of(row)]

    def read(self, row: Row) -> _Reading:
        text, (before, after) = text_field(row, "text"), self.spec.wrapping
        found = self.spec.tokenizer_for(text)(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ids, offsets = found["input_ids"], found["offset_mapping"]
        places = token_places(text, offsets) if getattr(self.spec.config, "tags_each_token", False) else None
        size = self.window - len(before) - len(after)
        return _Reading(ids, offsets, words_of(text, offsets, places), overlapping_windows(len(ids), size))

    def example(self, reading: _Reading, window: Window, labels: dict[int, int] | None = None) -> Example:
        before, after = self.spec.wrapping
        ids = before + reading.ids[window.read.start : window.read.stop] + after
        if labels is None:
            return Example.of(ids)
        own = [labels.get(at, UNSCORED) if at in window.own else UNSCORED for at in window.read]
        return Example.of(ids, [UNSCORED] * len(before) + own + [UNSCORED] * len(after))

    def encode(self, row: Row, *, scoring: bool) -> Encoded[Example]:
        text, known = text_field(row, "text"), self.spec.config.label2id
        if len(text) > MAX_INPUT_CHARACTERS:
            return Encoded([], dropped=TOO_LONG_TO_READ)
        reading = self.read(row)
        tags, warnings = align(text, reading.words, self.spans(row))
        # A label that only scored rows have counts as missed, and the loss takes it for no span.
        labels = {word.token: known.get(tag, known.get("O", 0)) for word, tag in zip(reading.words, tags, strict=True)}
        examples = [self.example(reading, window, labels) for window in reading.windows]
        examples = [each for each in examples if set(each.labels) != {UNSCORED}]
        return Encoded(examples, dropped="no tokens", warnings=warnings)

    def describe(self, rows: Iterable[Row]) -> list[str]:
        labels = Counter(span.label for row in rows for span in spans_of(row))
        return [f"Spans: {listing((f'{label} {count:,}' for label, count in labels.most_common()), 20)}."]

    def show(self, example: Example) -> str:
        runs: list[tuple[str, list[int]]] = [("O", [])]
        for token, label in zip(example.input_ids, example.labels, strict=True):
            tag = "" if label == UNSCORED else self.spec.config.id2label[label]
            if token in self.spec.wrapping[1]:
                tag = "O"
            if tag.startswith("B-") or (tag == "O" and runs[-1][0] != "O"):
                runs.append((tag, []))
            runs[-1][1].append(token)
        texts = ((tag, self.spec.spell(ids).strip()) for tag, ids in runs if ids)
        return " ".join(text if tag == "O" else f"⟦{text} → {tag[2:]}⟧" for tag, text in texts)


@dataclass(frozen=True)
class _Tagger(Predictor):
    encoder: _SpanEncoder

    reads_windows = True

    def predict(self, engine: Engine, rows: Sequence[Row], options: GenerationOptions) -> Iterator[list[Prediction]]:
        options.refuse_search("A tagger", samples=False)
        spec, readings = self.encoder.spec, list(map(self.encoder.read, rows))
        tags = [spec.config.id2label[at] for at in range(spec.config.num_labels)]
        logprobs = [np.zeros((len(each.ids), len(tags)), np.float32) for each in readings]
        every = [(at, window) for at, each in enumerate(readings) if each.words for window in each.windows]
        for group in batched(every, max(_WINDOWS_A_PASS, len(rows))):
            batch = collate([self.encoder.example(readings[at], window) for at, window in group], spec.pad_id)
            for (at, (read, own)), found in zip(group, engine.class_logits(batch).log_softmax(-1), strict=True):
                skipped = len(spec.wrapping[0]) + own.start - read.start
                logprobs[at][own.start : own.stop] = found[skipped : skipped + len(own)].numpy()
        for row, reading, scores in zip(rows, readings, logprobs, strict=True):
            words = reading.words
            if row.get("tokens") and (joined := joined_tokens(row["tokens"]))[0] == row["text"]:
                words = words_of(row["text"], reading.offsets, joined[1])  # The user's tokens are not cut.
            spans = best_spans(words, scores[[word.token for word in words]], tags)
            yield [Prediction(as_output(row["text"], spans))]

    def usage(self, made_up_row: Callable[[Row], Row]) -> Usage:
        return Usage("token-classification", _USAGE)


@dataclass(frozen=True, kw_only=True)
class _SpanEvaluator(MatchEvaluator):
    encoder: _SpanEncoder
    names: tuple[str, ...] = ("loss", "accuracy")
    wanted: Sequence[str] = ("f1", "precision", "recall")

    f1 = "f1"
    kind = "label"

    def cases(self, rows: Iterable[Row]) -> list[Case]:
        return [Case(row, row["text"], [as_output(row["text"], sorted(set(self.encoder.spans(row))))]) for row in rows]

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
        seen = Counter(row["text"][a:b].casefold() for row in rows for a, b, _ in _look_up(row["text"], entries))
        entries = {words: label for words, label in entries.items() if 2 * marked[words].total() >= seen[words]}
        outputs = [as_output(case.question, _look_up(case.question, entries)) for case in cases]
        explanation = "the dictionary is the training spans, looked up wherever they stand, if they were mostly marked"
        return [Baseline("dictionary", explanation, outputs)]


def _look_up(text: str, entries: dict[str, str]) -> Iterator[Tagged]:
    """The longest entry at each place, from the left."""
    borders, done = [0, *itertools.accumulate(map(len, pieces_of(text)))], 0
    for at, start in enumerate(borders):
        for end in reversed(borders[at + 1 : at + 1 + _LONGEST_ENTRY]) if start >= done else ():
            if label := entries.get(text[start:end].casefold()):
                yield Tagged(start, done := end, label)
                break
