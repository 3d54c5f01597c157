"""Writes a text's fields as JSON that the schema accepts."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from transformers import GenerationConfig

from hfrecipes.data.clipping import clipped
from hfrecipes.data.spec import Row
from hfrecipes.generate.decoding import decode, end_ids, split_end
from hfrecipes.generate.engine import Engine, with_budget
from hfrecipes.generate.json_constraint import GrammarConstraint, accepts, completed
from hfrecipes.generate.json_grammar import grammar_for
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.generate.predictor import Prediction, Predictor, Usage, refused
from hfrecipes.generate.vocabulary import token_bytes
from hfrecipes.language.pieces import pieces_of
from hfrecipes.language.schemas import as_written, fault
from hfrecipes.modeling.prompts import Prompter
from hfrecipes.tasks.encoder import text_field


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


@dataclass(frozen=True)
class Extractor(Predictor):
    extraction: Extraction
    prompter: Prompter
    window: int
    constrained: bool

    must_stop = True
    cuts_inputs = True

    @property
    def output_fields(self) -> Sequence[str]:
        return list(self.extraction.schema["properties"])

    def predict(self, engine: Engine, rows: Sequence[Row], options: GenerationOptions) -> list[list[Prediction]]:
        config, samples = options.resolve(engine.generation_config), options.samples
        limit = min(self.window, engine.positions or self.window)
        config = with_budget(
            config, min(config.max_new_tokens, limit if engine.spec.is_encoder_decoder else limit // 2)
        )
        room = limit if engine.spec.is_encoder_decoder else limit - config.max_new_tokens
        texts, prompts = zip(*(self._fitting(row, room) for row in rows), strict=True)
        grammars = [grammar_for(self.extraction.schema, self.extraction.copied, text) for text in texts]
        results = [refused("nothing in the text can be a field that the schema requires", options)] * len(rows)
        for at in (at for at, prompt in enumerate(prompts) if len(prompt) > room):
            results[at], grammars[at] = refused("the context leaves no room for the text", options), None
        left, is_free = {at: each for at, each in enumerate(grammars) if each}, options.free or not self.constrained
        spelled = token_bytes(engine.spec.tokenizer)

        def read(outputs: list[list[int]], number: int) -> list[tuple[bytes, bool]]:
            own = (split_end(ids, config) for ids in outputs[number * samples : (number + 1) * samples])
            return [(b"".join(spelled[at] or b"" for at in ids if at < len(spelled)), ended) for ids, ended in own]

        if left and (is_free or not engine.steers):
            outputs = engine.generate([prompts[at] for at in left], config)
            for number, (at, grammar) in enumerate(list(left.items())):
                if is_free or all(accepts(grammar, written) for written, _ in read(outputs, number)):
                    results[at] = [_as_it_is(*each) for each in read(outputs, number)]
                    del left[at]
        if left:
            outputs = _constrained(engine, [prompts[at] for at in left], list(left.values()), config)
            for number, (at, grammar) in enumerate(left.items()):
                results[at] = [self._valid(grammar, written) for written, _ in read(outputs, number)]
        return [_noted(own, text, row["text"]) for own, text, row in zip(results, texts, rows, strict=True)]

    def _fitting(self, row: Row, room: int) -> tuple[str, list[int]]:
        """As much of the text as fits, and its prompt. Examples in the prompt give way to it."""
        text, shots = text_field(clipped(row, room), "text"), row.get("_shots", ())
        while True:
            prompt = self.prompter.prompt(self.extraction.source(row, text), shots) + self.prompter.lead()
            if len(prompt) <= room or not text:
                return text, prompt
            if not shots:
                text = "".join(pieces_of(text[: int(0.98 * len(text) * room / len(prompt))])[:-1])
            shots = ()

    def _valid(self, grammar: str, written: bytes) -> Prediction:
        schema = self.extraction.schema
        if accepts(grammar, written):
            found = _as_it_is(written, True)
        elif parts := completed(grammar, written):
            value = json.loads("".join(parts))
            _drop_unasked(value, value, parts[0], schema)
            lost = "what the schema requires is filled in" if parts[1].strip("{}]") else "later fields may be missing"
            output = json.dumps(value, ensure_ascii=False)
            found = Prediction(output, "cut_off", f"the model did not finish, so {lost}", fields=value)
        else:
            return Prediction("", "refused", "the model did not finish, and no end was found that the schema accepts")
        if problem := fault(found.fields, schema):
            return Prediction("", "refused", f"no output met the schema: {problem}")
        return found

    def usage(self, made_up_row: Callable[[Row], Row]) -> Usage:
        source = self.extraction.source(made_up_row({}))
        code = self.prompter.setup_code(source, lead=True) + self.prompter.output_code()
        sentence = "`hfrecipes generate` guarantees the schema. For another engine's JSON mode, it is in the config:"
        return Usage(
            "text-generation", code, {sentence: 'import json\n\nprint(json.loads(model.config.extraction)["schema"])\n'}
        )


def _constrained(
    engine: Engine, prompts: Sequence[list[int]], grammars: Sequence[str], config: GenerationConfig
) -> list[list[int]]:
    constraint = GrammarConstraint(engine.spec.tokenizer, grammars, end_ids(config))
    return decode(engine.model, engine.spec.tokenizer, engine.prompt_batch(prompts), config, constraint)


def parsed(output: str) -> Any:
    """None where it is no JSON."""
    try:
        return json.loads(output)
    except (ValueError, RecursionError):
        return None


def _as_it_is(written: bytes, ended: bool) -> Prediction:
    output = written.decode(errors="replace").strip()
    fields = value if isinstance(value := parsed(output), dict) else {}
    return Prediction(output, "ok" if ended else "cut_off", fields=fields)


def _drop_unasked(part: Any, whole: Any, written: str, schema: Mapping[str, Any]) -> None:
    """Filling in a required field may have passed through an optional one."""
    for key in list(part) if isinstance(part, dict) else ():
        if json.dumps(key, ensure_ascii=False) + ": " not in written:
            before = dict(part)
            del part[key]
            if fault(whole, schema):
                part.clear()
                part.update(before)
    for each in part.values() if isinstance(part, dict) else part if isinstance(part, list) else ():
        _drop_unasked(each, whole, written, schema)


def _noted(predictions: list[Prediction], read: str, text: str) -> list[Prediction]:
    cut = f"only its first {len(read):,} characters were read" if len(read) < len(text) else ""
    return [replace(each, note="; ".join(filter(None, [each.note, cut]))) for each in predictions]
