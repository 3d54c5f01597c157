"""From a token classifier's logits to fields. An ONNX export ships this source too."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal, NamedTuple

import numpy as np

from hfrecipes.tasks.tag.decoding import Answer, NoRoom, Reading, Span, SpanDecoder, best_spans, log_softmax


class Field(NamedTuple):
    path: list[str]
    choices: list[Any]
    """Empty for a field that is copied from the text."""
    is_list: bool
    if_absent: Literal["omit", "null", "empty", "guess"]
    """What the schema asks for where the model finds no value."""

    @property
    def name(self) -> str:
        return ".".join(self.path)

    def choice_tag(self, choice: Any) -> str:
        return f"{self.name}={json.dumps(choice, ensure_ascii=False)}"


@dataclass(frozen=True, kw_only=True)
class FieldDecoder(SpanDecoder):
    """A copied field is a span. A choice is the tag of the field's name, which stands before the context and text."""

    fields: list[Field]
    context: list[str]
    text_tokens: int | None

    def read(self, text: str, tokenizer: Any, context: Mapping[str, str]) -> Reading:
        lead, markers = list[int](), []
        for field in self.fields:
            if field.choices:
                markers.append(len(self.wrapping[0]) + len(lead))
                lead += tokenizer(f"{field.name}?\n", add_special_tokens=False)["input_ids"]
        given = {name.casefold(): value for name, value in context.items() if value not in (None, "")}
        lines = "".join(f"{name}: {given[name.casefold()]}\n" for name in self.context if name.casefold() in given)
        room = self.window - sum(map(len, self.wrapping))
        lead += tokenizer(lines, add_special_tokens=False, verbose=False)["input_ids"]
        size = min(room - len(lead), self.text_tokens or room)
        if size <= room // 16:  # Windows of a few words would be many, and tell little.
            raise NoRoom("the context leaves no room for the text")
        return self._in_windows(text, tokenizer, lead, size)._replace(markers=markers)

    def decode(self, reading: Reading, logits: Sequence[np.ndarray]) -> Answer:
        logprobs = self._word_logprobs(reading, logits)
        spans, logprob = best_spans(reading.words, logprobs, self.tags)
        answer, disputed = dict[str, Any](), []
        markers, first_choice = iter(reading.markers), len(self.tags)
        for field in self.fields:
            if field.choices:
                columns = [0, *range(first_choice, first_choice + len(field.choices))]
                marker, first_choice = next(markers), columns[-1] + 1
                scores = log_softmax(np.array([window[marker, columns] for window in logits]))
                values, of_choice = _chosen(field, scores, spans_by_window(reading, spans))
                logprob += of_choice
            else:
                own = [span for span in spans if span.label == field.name]
                if not own and field.if_absent == "guess":
                    own = self._likeliest_span(field, reading, logprobs)
                    logprob += sum(sum(span.logprobs) for span in own)
                if not field.is_list:
                    own.sort(key=lambda span: -fmean(span.logprobs))
                values = list(dict.fromkeys(reading.text[span.start : span.end] for span in own))
            if len(values) > 1 and not field.is_list:
                logprob -= np.log(len(values))
                if len(reading.windows) > 1:
                    disputed.append(field.name)
            _put(answer, field, values)
        return Answer(answer, self._confidence(logprob), disputed)

    def _likeliest_span(self, field: Field, reading: Reading, logprobs: np.ndarray) -> list[Span]:
        """From the word that is likeliest to begin it. A text with no word has none."""
        if not reading.words:
            return []
        begin, inner = self.tags.index(f"B-{field.name}"), self.tags.index(f"I-{field.name}")
        first = last = int(logprobs[:, begin].argmax())
        while last + 1 < len(logprobs) and logprobs[last + 1, inner] > logprobs[last + 1, 0]:
            last += 1
        return [Span(reading.words[first].start, reading.words[last].end, field.name, (logprobs[first, begin],))]


def spans_by_window(reading: Reading, spans: Sequence[Span]) -> list[int]:
    """How many of the spans start in each window."""
    starts = {span.start for span in spans}
    tokens = {word.token for word in reading.words if word.start in starts}
    return [len(tokens.intersection(read)) for read, _ in reading.windows]


def _chosen(field: Field, logprobs: np.ndarray, spans: Sequence[int]) -> tuple[list[Any], float]:
    """The windows' choices and their log-probability. `logprobs` is (windows, 1 + choices), with none first."""
    best = logprobs.argmax(1)
    if field.if_absent == "guess" and not best.any():
        window, choice = np.unravel_index(logprobs[:, 1:].argmax(), logprobs[:, 1:].shape)
        best[window] = 1 + choice
    chances = logprobs[range(len(best)), best]
    # The window that has the most to say is the likeliest to be about the fields.
    order = sorted(np.flatnonzero(best).tolist(), key=lambda window: (-spans[window], -chances[window]))
    return [field.choices[at - 1] for at in dict.fromkeys(best[order])], float(chances.sum())


def _put(answer: dict[str, Any], field: Field, values: list[Any]) -> None:
    if not values and field.if_absent == "omit":
        return
    for key in field.path[:-1]:
        answer = answer.setdefault(key, {})
    if values:
        answer[field.path[-1]] = values if field.is_list else values[0]
    else:
        answer[field.path[-1]] = {"null": None, "empty": [], "guess": ""}[field.if_absent]
