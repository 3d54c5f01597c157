"""A JSON Schema for extracted fields: inferred from examples or read from a file, and which values are copied."""

import itertools
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cache, partial
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator, SchemaError, ValidationError
from jsonschema.exceptions import best_match
from jsonschema.validators import extend, validator_for
from llguidance import LLMatcher, LLTokenizer

from hfrecipes.errors import UserError
from hfrecipes.language.pieces import pieces_of
from hfrecipes.limits import MAX_CONFIG_BYTES, MAX_FIELDS, MAX_NESTING

Schema = Mapping[str, Any]

MOSTLY_COPIED = 0.9
MOST_CHOICES = 30
_ROWS_A_CHOICE = 3
REMARKS = {"type", "title", "description", "default", "examples", "$comment", "$schema"}
"""The keywords that restrict a value no further than to its type."""
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}

_YEAR = "([1-9]...|.[1-9]..|..[1-9].|...[1-9])"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_DAY = f"({_YEAR}-(1.-..|0[^2]-..|02-([01].|2[0-8]))|(..{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_EXISTS = {"date": f"^{_DAY}", "time": "^..:..:[0-5]", "date-time": f"^{_DAY}...:..:[0-5]"}
"""llguidance's formats also allow the year 0, 29 February in any year, and a 60th second in any minute."""


def inside(path: str, key: str) -> str:
    """A field's name, such as `address.city`. A list's items have the name of the list."""
    return f"{path}.{key}" if path else key


def without_absent(value: Any) -> Any:
    """Null, an empty text and an empty list all say that a field is not there."""
    if isinstance(value, dict):
        return {key: kept for key, each in value.items() if (kept := without_absent(each)) is not None} or None
    if isinstance(value, list):
        return [kept for each in value if (kept := without_absent(each)) is not None] or None
    return value.strip() or None if isinstance(value, str) else value


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, each in value.items():
            yield from leaves(each, inside(path, key))
    elif isinstance(value, list):
        for each in value:
            yield from leaves(each, path)
    elif value not in (None, ""):
        yield path, value


def parts_of(schema: Any, path: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """The schema and each schema inside it, under its field's name."""
    if not isinstance(schema, dict):
        return
    yield path, schema
    for key, part in schema.get("properties", {}).items():
        yield from parts_of(part, inside(path, key))
    for part in [schema.get("items"), *schema.get("anyOf", ()), *schema.get("oneOf", ())]:
        yield from parts_of(part, path)


def is_in_text(value: str, text: str) -> bool:
    return next(starts_in(value, text), None) is not None


def starts_in(value: str, text: str) -> Iterator[int]:
    """As whole words, numbers or characters: `cat` is not in `catalogue`."""
    start = text.find(value)
    while start >= 0:
        first = max(0, start - 20)
        borders = {0, *itertools.accumulate(map(len, pieces_of(text[first : start + len(value) + 20])))}
        if {start - first, start - first + len(value)} <= borders:
            yield start
        start = text.find(value, start + 1)


def copied_fields(examples: Iterable[tuple[str, Any]]) -> list[str]:
    """Those whose values nearly always stand in the text. Each example is a text and its fields."""
    copied, seen = Counter[str](), Counter[str]()
    for text, fields in examples:
        for path, value in leaves(fields):
            if isinstance(value, str):
                seen[path] += 1
                copied[path] += is_in_text(value, text)
    return [path for path, count in seen.items() if copied[path] >= MOSTLY_COPIED * count]


def infer_schema(values: Sequence[Any], copied: Sequence[str], path: str = "") -> dict[str, Any]:
    """The values have nothing absent in them. No field is required, since a text may lack any."""
    kinds = {kind: [each for each in values if _TYPES[type(each)] == kind] for kind in _TYPES.values()}
    if kinds["number"]:
        kinds["number"] += kinds.pop("integer")
    each = [_of_one_type(kind, own, copied, path) for kind, own in kinds.items() if own]
    return each[0] if len(each) == 1 else {"anyOf": each}


def _of_one_type(kind: str, values: Sequence[Any], copied: Sequence[str], path: str) -> dict[str, Any]:
    if kind == "object":
        if len(keys := dict.fromkeys(itertools.chain(*values))) > MAX_FIELDS:
            raise UserError(
                f"The rows' fields have {len(keys):,} different names, and the limit is {MAX_FIELDS}. "
                "Make what varies a value, as in a list of objects."
            )
        properties = {
            key: infer_schema([each[key] for each in values if key in each], copied, inside(path, key)) for key in keys
        }
        return {"type": kind, "properties": properties, "additionalProperties": False}
    if kind == "array":
        return {"type": kind, "items": infer_schema(list(itertools.chain(*values)), copied, path)}
    if kind == "string" and path not in copied:
        counts = Counter(values)
        # The share of values that occur once is about the chance that the next row has a new one.
        is_closed = 50 * sum(count == 1 for count in counts.values()) <= len(values)
        if is_closed and len(counts) <= min(MOST_CHOICES, len(values) / _ROWS_A_CHOICE):
            return {"type": kind, "enum": sorted(counts)}
    return {"type": kind}


def read_schema(name: str) -> dict[str, Any]:
    """With each `$ref` replaced by what it points to."""
    path = Path(name).expanduser()
    if not path.is_file() or path.stat().st_size > MAX_CONFIG_BYTES:
        raise UserError(f"objective.schema={name} must be a JSON Schema file of up to {MAX_CONFIG_BYTES:,} bytes.")
    try:
        schema = json.loads(path.read_bytes())
        if not isinstance(schema, dict):
            raise SchemaError("it is no object")
        validator_for(schema, Draft202012Validator).check_schema(schema)
    except (ValueError, RecursionError, SchemaError) as error:
        raise UserError(f"{name} is no JSON Schema: {getattr(error, 'message', error)}. Fix that.") from error
    inlined = _inlined(schema, schema, name, itertools.count())
    if not inlined.get("properties") or inlined.setdefault("type", "object") != "object":
        raise UserError(f'{name} must describe an object, with "type": "object" and its fields under "properties".')
    return dict(inlined)


def _inlined(part: Any, root: Schema, name: str, parts: Iterator[int], depth: int = 0) -> Any:
    if depth > MAX_NESTING or next(parts) > MAX_CONFIG_BYTES:
        raise UserError(f"{name} refers to itself, or too often to its parts. Write out as many levels as you need.")
    if isinstance(part, list):
        return [_inlined(each, root, name, parts, depth + 1) for each in part]
    if not isinstance(part, dict):
        return part
    if not isinstance(reference := part.get("$ref"), str):
        kept = (key for key in part if depth or key not in ("$defs", "definitions", "$id"))
        return {key: _inlined(part[key], root, name, parts, depth + 1) for key in kept}
    target: Any = root if reference.startswith("#") else None
    for step in reference.split("/")[1:]:
        target = target.get(step) if isinstance(target, dict) else None
    if not isinstance(target, dict):
        raise UserError(f"{name} refers to {reference}, which is not in it. Put that part under $defs.")
    return _inlined(target | {key: part[key] for key in part.keys() - {"$ref"}}, root, name, parts, depth + 1)


def with_real_dates(part: Any) -> Any:
    """The schema for llguidance."""
    if isinstance(part, list):
        return list(map(with_real_dates, part))
    if not isinstance(part, dict):
        return part
    found = dict(part)
    for key in part.keys() - {"const", "enum"}:
        if key in ("properties", "patternProperties") and isinstance(part[key], dict):  # Its keys are not keywords.
            found[key] = {name: with_real_dates(each) for name, each in part[key].items()}
        else:
            found[key] = with_real_dates(part[key])
    if pattern := _EXISTS.get(str(part.get("format"))):
        found["allOf"] = [*found.get("allOf", ()), {"pattern": pattern}]
    return found


@cache
def byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


@cache
def _format_matcher(name: str) -> LLMatcher:
    grammar = LLMatcher.grammar_from_json_schema(with_real_dates({"type": "string", "format": name}))
    return LLMatcher(byte_tokenizer(), grammar, log_level=0)


def _format(validator: Any, name: str, value: Any, schema: Schema) -> Iterator[ValidationError]:
    """As decoding is held to it. A format that llguidance does not know restricts nothing."""
    matcher = _format_matcher(name).deep_copy()
    if isinstance(value, str) and not matcher.is_error() and not matcher.consume_tokens([*json.dumps(value).encode()]):
        yield ValidationError(f"{value!r} is not in the format {name}")


def _multiple_of(validator: Any, step: float, value: Any, schema: Schema) -> Iterator[ValidationError]:
    """jsonschema divides in binary, and refuses one price in ten as no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


_exact = cache(partial(extend, validators={"format": _format, "multipleOf": _multiple_of}))


def fault(value: Any, schema: Schema, exact: bool = True) -> str | None:
    """Why the schema does not accept the value. Unless `exact`, by jsonschema's rules alone."""
    for name, each in leaves(value) if exact else ():
        if isinstance(each, float) and not math.isfinite(each):  # Python reads 5e999 and NaN.
            return f"{name}: the number is too large to hold, or is none"
    kind = validator_for(schema, Draft202012Validator)
    error = best_match((_exact(kind) if exact else kind)(schema).iter_errors(value))
    return error and ": ".join(filter(None, [".".join(map(str, error.path)), error.message[:200]]))


def alternatives(schema: Schema) -> list[Schema]:
    """The schema as choices that each have one type, or none."""
    if key := next((key for key in ("anyOf", "oneOf") if key in schema), None):
        rest = {name: value for name, value in schema.items() if name != key}
        return [one for each in schema[key] for one in alternatives(rest | (each if isinstance(each, dict) else {}))]
    if isinstance(schema.get("type"), list):
        return [{**schema, "type": kind} for kind in schema["type"]]
    return [schema]


def as_written(value: Any, schema: Any) -> Any:
    """A row's value as the model is to write it: in the schema's order, and absent only as the schema allows."""
    choices = alternatives(schema) if isinstance(schema, dict) else [{}]
    if isinstance(value, dict):
        own: Schema = next((each for each in choices if "properties" in each), {"properties": {}})
        known, needed = own["properties"], own.get("required", ())
        keys = [key for key in {**known, **value} if key in needed or without_absent(value.get(key)) is not None]
        return {key: as_written(value.get(key), known.get(key)) for key in keys}
    if isinstance(value, list):
        items = next((each["items"] for each in choices if "items" in each), None)
        return [as_written(each, items) for each in value if without_absent(each) is not None]
    kinds = {each.get("type") for each in choices}
    if value is None and "null" not in kinds:
        return [] if "array" in kinds else None
    if isinstance(value, str) and not kinds & {"string", None}:  # A sheet's cells are all text.
        try:
            return as_written(json.loads(value.lower() if "boolean" in kinds else value), schema)
        except (ValueError, RecursionError):
            return value
    return value.strip() if isinstance(value, str) else value
