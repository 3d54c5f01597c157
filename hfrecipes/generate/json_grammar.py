"""A schema and a text as a grammar for llguidance, in which copied fields can only be stretches of that text."""

import itertools
import json
from collections.abc import Collection
from functools import cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from hfrecipes.errors import UserError
from hfrecipes.language.pieces import pieces_of
from hfrecipes.language.schemas import Schema, alternatives, fault, inside

_SPACING = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_REMARKS = {"type", "title", "description", "default", "examples", "$comment", "$schema", "format"}
_LAID_OUT = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "minItems", "maxItems"},
}
_PIECES_OF_A_PATTERN = 24
"""The longest copy that is tried against a pattern or a length."""
_LIMITS = LLParserLimits(
    max_items_in_row=1_000_000,
    initial_lexer_fuel=1_000_000_000,
    step_lexer_fuel=1_000_000_000,
    step_max_items=10_000_000,
    max_lexer_states=2_000_000,
    max_grammar_size=10_000_000,
    verbose_errors=False,
)
"""llguidance's own are for a server that takes anyone's grammar, and a copy from a few pages of text passes them."""


@cache
def byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


def matcher_for(grammar: str, tokenizer: LLTokenizer | None = None) -> LLMatcher:
    """It raises nothing: past a limit, or after a token that the grammar lacks, it has `get_error`."""
    return LLMatcher(tokenizer or byte_tokenizer(), grammar, log_level=0, limits=_LIMITS)


def check_schema(schema: Schema, name: str) -> None:
    if error := LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(dict(schema))):
        raise UserError(f"Decoding cannot be held to {name}: {error.strip()}. Leave that out of it.")


def grammar_for(schema: Schema, copied: Collection[str], text: str) -> str | None:
    """None if a required field must be copied, and nothing in the text can be it."""
    rules = _Rules(copied, text)
    if (start := rules.value(schema, "")) is None:
        return None
    # Without forcing, any tokens may spell a fixed part. SentencePiece puts a space before the first.
    return "\n".join(['%llguidance {"no_forcing": true}', f'start: " "? {start}', *rules.lines, ""])


class _Rules:
    """Objects and lists are laid out here, and llguidance compiles the values that are not copied."""

    def __init__(self, copied: Collection[str], text: str) -> None:
        self._copied, self._pieces, self._is_blank = copied, pieces_of(text), not text.strip()
        self.lines: list[str] = []
        if copied and not self._is_blank:
            chunks = [json.dumps(piece, ensure_ascii=False)[1:-1] for piece in self._pieces]
            self.lines.append(f"STRETCH: %regex {json.dumps({'substring_chunks': chunks})}")
            self.lines.append(r'COPY: "\"" (STRETCH & /(?s)\S(.*\S)?/) "\""')

    def _rule(self, body: str) -> str:
        self.lines.append(f"r{len(self.lines)}: {body}")
        return f"r{len(self.lines) - 1}"

    def _compiled(self, schema: Schema) -> str:
        return self._rule(f"%json {json.dumps({**schema, 'x-guidance': _SPACING})}")

    def value(self, schema: Schema | bool, path: str, *, required: bool = False) -> str | None:
        if isinstance(schema, bool):
            return self._compiled({}) if schema else None
        choices = [rule for each in alternatives(schema) if (rule := self._one(each, path))]
        if not choices and required and not fault("", schema):
            return '"\\"\\""'  # An empty text invents nothing.
        return self._rule(" | ".join(choices)) if choices else None

    def _one(self, schema: Schema, path: str) -> str | None:
        kind = schema.get("type") or ("object" if "properties" in schema else "")
        if kind in ("string", "") and path in self._copied and not schema.keys() & {"enum", "const"}:
            return self._copy(schema)
        if not schema.keys() & {"properties", "items"} or kind not in _LAID_OUT:
            return self._compiled(schema)
        if others := schema.keys() - _LAID_OUT["object"] - _LAID_OUT["array"] - _REMARKS:
            if any(not path or name == path or name.startswith(f"{path}.") for name in self._copied):
                raise UserError(f"The schema's {min(others)} cannot be kept around a copied field. Leave it out.")
            return self._compiled(schema)
        return self._object(schema, path) if kind == "object" else self._array(schema, path)

    def _copy(self, schema: Schema) -> str | None:
        if self._is_blank:
            return None
        if schema.keys() <= _REMARKS - {"format"}:
            return "COPY"
        pieces = self._pieces
        runs = (itertools.accumulate(pieces[at : at + _PIECES_OF_A_PATTERN]) for at in range(len(pieces)))
        fits = matcher_for(LLMatcher.grammar_from_json_schema({**schema, "type": "string"}))
        quoted = (json.dumps(each, ensure_ascii=False) for each in set(itertools.chain(*runs)) if each == each.strip())
        found = [each for each in quoted if fits.validate_tokens(list(each.encode())) == len(each.encode())]
        if not found:
            return None
        # In capitals it is one token of the grammar, where a rule would give the parser an item for each copy.
        self.lines.append(f"COPY{len(self.lines)}: {' | '.join(map(_literal, sorted(found)))}")
        return f"COPY{len(self.lines) - 1}"

    def _object(self, schema: Schema, path: str) -> str | None:
        """From the last field back: what may come first, and what may follow another."""
        needed, first, following = schema.get("required", ()), '""', '""'
        for key, own in reversed(
            {**schema["properties"], **{key: schema["properties"].get(key, True) for key in needed}}.items()
        ):
            if (value := self.value(own, inside(path, key), required=key in needed)) is None:
                if key in needed:
                    return None
                continue
            member = f"{_literal(json.dumps(key, ensure_ascii=False) + ': ')} {value} {following}"
            first = self._rule(member + ("" if key in needed else f" | {first}"))
            following = self._rule(f'", " {member}' + ("" if key in needed else f" | {following}"))
        return self._rule(rf"/\{{ ?/ {first} / ?\}}/")

    def _array(self, schema: Schema, path: str) -> str | None:
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if most == 0 or (item := self.value(schema["items"], path)) is None:
            return None if least else '"[]"'
        more = "" if most == 1 else f'(", " {item}){{{max(0, least - 1)},{"" if most is None else most - 1}}}'
        return self._rule(f'"[" ({item} {more}){"" if least else "?"} "]"')


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=True)
