"""Writes a text's fields as JSON that the schema accepts, a window at a time."""

import copy
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from transformers import GenerationConfig

from hfrecipes.data.clipping import clipped
from hfrecipes.data.records import listing
from hfrecipes.data.spec import Row
from hfrecipes.generate.constraint import token_bytes
from hfrecipes.generate.engine import Engine, batched, decode, end_ids, split_end, with_budget
from hfrecipes.generate.json import GrammarConstraint, accepts, completed, grammar_for
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.generate.predictor import Prediction, Usage, refused
from hfrecipes.language.schemas import Schema, as_written, fault, inside, is_in_text, leaves, parts_of, without_absent
from hfrecipes.modeling.prompts import Prompter
from hfrecipes.tasks.encoding import Encoded, Example, text_field
from hfrecipes.tasks.extract.fields import NO_PLACE, Extraction, FieldTask, parsed
from hfrecipes.tasks.seq2seq.task import Writer
from hfrecipes.tasks.seq2seq.vocabulary import unread
from hfrecipes.tasks.windows import text_windows

_SMALLEST_WINDOW = 16
_WINDOWS_A_BATCH = 8


def window_schema(schema: Schema) -> Schema:
    """A window may lack a field or an item that the whole text must have."""
    relaxed = copy.deepcopy(dict(schema))
    relaxed.pop("required", None)
    for _, part in parts_of(relaxed):
        part.pop("minItems", None)
    return relaxed


def window_targets(fields: Any, text: str, windows: Sequence[str]) -> list[Any]:
    """For each window, the fields that it supports, or None."""
    located = {word for _, value in leaves(fields) if is_in_text(word := _spelled(value), text)}
    return [_supported(fields, located, {word for word in located if is_in_text(word, window)}) for window in windows]


def _spelled(value: Any) -> str:
    return value.strip() if isinstance(value, str) else json.dumps(value)


def _supported(value: Any, located: set[str], in_window: set[str]) -> Any:
    """A value that stands nowhere in the text, such as a choice, goes with the values of its object that do."""
    words = located & {_spelled(leaf) for _, leaf in leaves(value)}
    if not words & in_window:
        return None
    if not isinstance(value, dict | list):
        return value

    def part(each: Any) -> Any:
        has_place = any(_spelled(leaf) in located for _, leaf in leaves(each))
        return _supported(each, located, in_window) if has_place else each

    if isinstance(value, list):
        return [part(each) for each in value]
    return {key: part(each) for key, each in value.items()}


def merged(answers: Sequence[Mapping[str, Any]]) -> tuple[dict[str, Any], list[str]]:
    """One answer from those of a text's windows, and the names of the fields on which they disagree."""
    disputed: list[str] = []
    present = [kept for answer in answers if (kept := without_absent(dict(answer)))]
    return _merged(present, "", disputed) if present else {}, disputed


def _merged(values: Sequence[Any], path: str, disputed: list[str]) -> Any:
    if all(isinstance(value, list) for value in values):
        return _joined(values)
    if all(isinstance(value, dict) for value in values):
        keys = dict.fromkeys(key for value in values for key in value)
        # The window that has the most to say is the likeliest to be about the fields.
        fullest_first = sorted(values, key=len, reverse=True)
        merged_fields = {}
        for key in keys:
            own = [value[key] for value in values if key in value]
            if not isinstance(own[0], list):
                own = [value[key] for value in fullest_first if key in value]
            merged_fields[key] = _merged(own, inside(path, key), disputed)
        return merged_fields
    if any(value != values[0] for value in values):
        disputed.append(path)
    return values[0]


def _joined(lists: Sequence[list[Any]]) -> list[Any]:
    """Windows overlap, so an item may be in two, and in one of them only in part."""
    facts = [[frozenset(leaves(item)) for item in items] for items in lists]
    joined: list[Any] = []
    seen: set[frozenset[tuple[str, Any]]] = set()
    for at, items in enumerate(lists):
        beside = [each for other in (at - 1, at + 1) if 0 <= other < len(lists) for each in facts[other]]
        for item, own in zip(items, facts[at], strict=True):
            if own not in seen and not any(own < each for each in beside):
                joined.append(item)
        seen.update(facts[at])
    return joined


def windows_of(row: Row, extraction: Extraction, prompter: Prompter, room: int) -> list[str]:
    """The stretches of the row's text whose prompts have up to `room` tokens. None fit if the context fills it."""

    def prompt_size(text: str) -> int:
        return len(prompter.prompt(extraction.source(row, text)) + prompter.lead())

    text, fixed = text_field(row, "text"), prompt_size("")
    if room - fixed < _SMALLEST_WINDOW:
        return [text] if prompt_size(text) <= room else []
    size = min(room - fixed, extraction.text_tokens or room)
    return text_windows(text, size, lambda stretch: prompt_size(stretch) - fixed)


class _Request(NamedTuple):
    """One pass of the model, over a text or a window of it."""

    prompt: list[int]
    grammar: str | None
    """None if nothing in the text can be a field that the schema requires."""
    schema: Schema
    copied: Sequence[str]


class FieldWriter(FieldTask, Writer):
    cuts_rows = False
    writes_text = False
    reads_windows = True

    def encode_fields(self, row: Row, fields: dict[str, Any], scoring: bool) -> Encoded[Example]:
        target = self.extraction.target(row)
        pair = clipped({"source": self.extraction.source(row), "target": target}, self.window)
        encoded = self.encode_pair(pair["source"], pair["target"], scoring)
        if (encoded.truncated or encoded.dropped) and not self.spec.cuts_texts:
            encoded = self._in_windows(row, target, encoded, scoring)
        if encoded.warnings and parsed(self.spec.detokenize(self.spec.tokenize(target))) == fields:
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
            parts.append(self.encode_pair(source, target, scoring))
        examples = [example for part in parts for example in part.examples]
        return Encoded(examples, any(part.truncated for part in parts), warnings=cut.warnings)

    def predict(self, engine: Engine, rows: Sequence[Row], options: GenerationOptions) -> list[list[Prediction]]:
        config, limit = options.resolve(engine.generation_config), min(self.window, engine.positions or self.window)
        budget = min(config.max_new_tokens, limit if engine.spec.is_encoder_decoder else limit // 2)
        config, room = with_budget(config, budget), limit if engine.spec.is_encoder_decoder else limit - budget
        options = replace(options, free=options.free or not self.settings.constrained)
        windows = [windows_of(row, self.extraction, self.prompter, room) for row in rows]

        def requests() -> Iterator[_Request]:
            for row, texts in zip(rows, windows, strict=True):
                schema = self.extraction.schema if len(texts) == 1 else window_schema(self.extraction.schema)
                yield from (self._request(row, text, schema, room) for text in texts)

        batches = batched(requests(), max(len(rows), _WINDOWS_A_BATCH))
        answers = (samples for batch in batches for samples in _generated(engine, batch, config, options))
        results = []
        for row, texts in zip(rows, windows, strict=True):
            by_window = list(itertools.islice(answers, len(texts)))
            if len(texts) <= 1:
                results.append(by_window[0] if texts else refused("the context leaves no room for the text", options))
                continue
            samples = [self._merged(parts) for parts in zip(*by_window, strict=True)]
            if not options.free and any(self._breaks_schema(each) for each in samples):
                request = self._fullest(row, texts, [each[0] for each in by_window], room)
                (wholes,) = _generated(engine, [request], config, options)
                samples = list(map(self._mended, samples, wholes))
            results.append(samples)
        doubts = (unread(self.spec, row["text"]) for row in rows)
        return [[each.flagged(doubt) for each in samples] for samples, doubt in zip(results, doubts, strict=True)]

    def _request(self, row: Row, text: str, schema: Schema, room: int) -> _Request:
        """Examples in the prompt give way to the text."""
        source, lead = self.extraction.source(row, text), self.prompter.lead()
        prompt = self.prompter.prompt(source, row.get("_shots", ())) + lead
        if len(prompt) > room:
            prompt = self.prompter.prompt(source) + lead
        return _Request(prompt, grammar_for(schema, self.extraction.copied, text), schema, self.extraction.copied)

    def _merged(self, parts: Sequence[Prediction]) -> Prediction:
        """From one answer for each window."""
        for part in parts:
            if not isinstance(parsed(part.output), dict):  # It was refused, or written freely.
                if part.status != "ok":
                    return part
                return replace(part, status="unsure", note="one part of the text gave no JSON")
        fields, disputed = merged([part.fields for part in parts])
        whole = _prediction(as_written(fields, self.extraction.schema))
        if cut_off := [part for part in parts if part.status == "cut_off"]:
            return replace(whole, status="cut_off", note=cut_off[0].note)
        doubts = [f"parts of the text disagree on {listing(disputed)}"] if disputed else []
        sure = {leaf for part in parts if part.status == "ok" for leaf in leaves(part.fields)}
        doubts += [part.note for part in parts if not sure.issuperset(leaves(part.fields))]
        return whole.flagged("; ".join(dict.fromkeys(doubts)))

    def _breaks_schema(self, prediction: Prediction) -> bool:
        return prediction.status != "refused" and bool(fault(prediction.fields, self.extraction.schema))

    def _fullest(self, row: Row, texts: Sequence[str], parts: Sequence[Prediction], room: int) -> _Request:
        """The window with the most fields among those that can meet the whole schema."""
        for text, _ in sorted(zip(texts, parts, strict=True), key=lambda pair: -len(pair[1].fields)):
            request = self._request(row, text, self.extraction.schema, room)
            if request.grammar:
                break
        return request

    def _mended(self, merged_answer: Prediction, whole: Prediction) -> Prediction:
        """`whole` is one window's answer under the whole schema. It takes each merged field that keeps it valid."""
        if not self._breaks_schema(merged_answer):
            return merged_answer
        if whole.status == "refused":
            return whole
        fields, schema = dict(whole.fields), self.extraction.schema
        for key, value in merged_answer.fields.items():
            if without_absent(value) is not None and not fault(fields | {key: value}, schema):
                fields[key] = value
        ordered = {key: fields[key] for key in {**schema["properties"], **fields} if key in fields}
        note = f"the parts of the text did not meet the schema together ({fault(merged_answer.fields, schema)})"
        is_cut_off = "cut_off" in (merged_answer.status, whole.status)
        return replace(_prediction(ordered), status="cut_off" if is_cut_off else "unsure", note=note)

    def usage(self, made_up_row: Callable[[Row], Row]) -> Usage:
        source = self.extraction.source(made_up_row({}))
        code = self.prompter.setup_code(source, lead=True) + self.prompter.output_code()
        sentence = "`hfrecipes generate` guarantees the schema. For another engine's JSON mode, it is in the config:"
        return Usage(
            "text-generation", code, {sentence: 'import json\n\nprint(json.loads(model.config.extraction)["schema"])\n'}
        )


def _generated(
    engine: Engine, requests: Sequence[_Request], config: GenerationConfig, options: GenerationOptions
) -> list[list[Prediction]]:
    """An engine that cannot be steered writes freely, and keeps the outputs that their grammar accepts."""
    results = [refused("nothing in the text can be a field that the schema requires", options)] * len(requests)
    left = {at: request.grammar for at, request in enumerate(requests) if request.grammar}
    tokenizer, spelled = engine.spec.tokenizer, token_bytes(engine.spec.tokenizer)

    def read(ids: list[int]) -> tuple[bytes, bool]:
        ids, ended = split_end(ids, config)
        return b"".join(spelled[token] or b"" for token in ids if token < len(spelled)), ended

    if left and (options.free or not engine.steers):
        outputs = engine.generate([requests[at].prompt for at in left], config)
        for at, samples in zip(list(left), batched(map(read, outputs), options.samples), strict=True):
            if options.free or all(accepts(left[at], text) for text, _ in samples):
                results[at] = [_as_it_is(text, ended) for text, ended in samples]
                del left[at]
    if left:
        engine, constraint = engine.in_torch(), GrammarConstraint(tokenizer, list(left.values()), end_ids(config))
        prompts = engine.prompt_batch([requests[at].prompt for at in left])
        outputs = decode(engine.model, tokenizer, prompts, config, constraint)
        for number, (at, samples) in enumerate(zip(left, batched(map(read, outputs), options.samples), strict=True)):
            if error := constraint.errors.get(number):
                reason = f"decoding could not be held to the schema ({error}). Lower objective.max_length"
                results[at] = refused(reason, options)
            else:
                schema, copied = requests[at].schema, requests[at].copied
                results[at] = [
                    _checked(_valid(left[at], schema, text), constraint.forced(number, text), copied)
                    for text, _ in samples
                ]
    return results


def _valid(grammar: str, schema: Schema, generated: bytes) -> Prediction:
    if accepts(grammar, generated):
        found = _as_it_is(generated, True)
    elif parts := completed(grammar, generated):
        value = json.loads("".join(parts))
        _drop_unasked(value, value, parts[0], schema)
        lost = "what the schema requires is filled in" if parts[1].strip("{}]") else "later fields may be missing"
        found = replace(_prediction(value), status="cut_off", note=f"the model did not finish, so {lost}")
    else:
        return Prediction("", "refused", "the model did not finish, and no end was found that the schema accepts")
    if problem := fault(found.fields, schema):
        return Prediction("", "refused", f"no output met the schema: {problem}")
    return found


def _checked(found: Prediction, forced: Sequence[str], copied: Sequence[str]) -> Prediction:
    """A model that wants a value which the text lacks is made to copy some other stretch, which is often wrong."""
    quoted = ((name, json.dumps(value, ensure_ascii=False)) for name, value in leaves(found.fields))
    names = dict.fromkeys(name for name, text in quoted if name in copied and text in forced)
    return found.flagged(f"the model wanted words that are not in the text for {listing(names)}" if names else "")


def _prediction(fields: dict[str, Any]) -> Prediction:
    return Prediction(json.dumps(fields, ensure_ascii=False), fields=fields)


def _as_it_is(generated: bytes, ended: bool) -> Prediction:
    output = generated.decode(errors="replace").strip()
    fields = value if isinstance(value := parsed(output), dict) else {}
    return Prediction(output, "ok" if ended else "cut_off", fields=fields)


def _drop_unasked(part: Any, whole: Any, generated: str, schema: Mapping[str, Any]) -> None:
    """Filling in a required field may have passed through an optional one."""
    for key in list(part) if isinstance(part, dict) else ():
        if json.dumps(key, ensure_ascii=False) + ": " not in generated:
            before = dict(part)
            del part[key]
            if fault(whole, schema):
                part.clear()
                part.update(before)
    for each in part.values() if isinstance(part, dict) else part if isinstance(part, list) else ():
        _drop_unasked(each, whole, generated, schema)
