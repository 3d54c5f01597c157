"""Reads JSON Lines, and JSON that is a list of rows, wraps one, or holds a table column by column."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from hfrecipes.data.columns import known_columns, name_key
from hfrecipes.data.decoding import TextFile
from hfrecipes.data.records import Part, Record, Request, Unusable, WrittenNumber, check_columns, listing, numbered
from hfrecipes.data.spec import Row
from hfrecipes.data.versions import Since
from hfrecipes.errors import UserError
from hfrecipes.limits import MAX_JSON_CHARACTERS, MAX_NESTING

_TOO_DEEP = f"is nested more than {MAX_NESTING} levels deep"
_DECODER = json.JSONDecoder(parse_float=WrittenNumber, strict=False)


def read_json(text: TextFile, request: Request) -> Part:
    if _is_json_lines(text, request):
        return keyed_part(text.name, lambda: text.records(lambda line: _line_cells(line, request)))
    items = _items(_parse_whole(text), text.name, request)
    return keyed_part(text.name, lambda: numbered(f"{text.name}, item", items, lambda item: _cells(item, request)))


def looks_like_json(text: TextFile) -> bool:
    return re.match(r'\s*(\[\s*)?\{\s*"[^"\n]+"\s*:', text.head(4096)) is not None


def keyed_part(name: str, records: Callable[[], Iterator[Record]]) -> Part:
    """A part whose records each bring their own keys, which may first appear anywhere and vary in case."""
    spellings: dict[str, str] = {}
    respelled: dict[str, str] = {}
    seen: set[str] = set()
    for record in records():
        if not seen.issuperset(record.cells):
            for key in record.cells:
                first = spellings.setdefault(name_key(key), key)
                if key not in seen:
                    respelled[key] = key if first in record.cells else first
                    seen.add(key)
            check_columns(name, len(spellings))

    def uniform() -> Iterator[Record]:
        for record in records():
            yield record._replace(cells={respelled[key]: value for key, value in record.cells.items()})

    columns = list(dict.fromkeys(respelled.values()))
    return Part(name, columns, records if len(columns) == len(respelled) else uniform)


def _is_json_lines(text: TextFile, request: Request) -> bool:
    """Goes by the content, since either format is often saved under the other's suffix."""
    head = text.head(1_000_000).lstrip()
    first, _, rest = head.partition("\n")
    try:
        value = _DECODER.decode(first)
    except (ValueError, RecursionError):
        spans_lines = first.strip() in ("[", "{") or first.startswith("[")
        return not head or (text.file.suffix != ".json" and not spans_lines)
    return bool(rest.strip()) or (isinstance(value, dict) and _is_row(value, request) and text.file.suffix != ".json")


def _line_cells(line: str, request: Request) -> Row | None:
    if not line.strip():
        return None
    try:
        value = _DECODER.decode(line.rstrip().removesuffix(","))
    except (ValueError, RecursionError) as error:
        raise Unusable(f"it {_fault(error)}") from None
    return _cells(value, request, shallow=line.count("[") + line.count("{") <= MAX_NESTING)


def _fault(error: ValueError | RecursionError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    return _TOO_DEEP if isinstance(error, RecursionError) else "holds a number with thousands of digits"


def _cells(value: Any, request: Request, *, shallow: bool = False) -> Row:
    if not shallow and _is_too_deep(value):
        raise Unusable(f"it {_TOO_DEEP}")
    if isinstance(value, dict | None):
        return value or {}
    if _is_pair(value, request):
        return {"1": value[0], "2": value[1]}
    if isinstance(value, str) and len(request.needed) == 1:
        return {request.main_column: value}
    raise Unusable(f'it is not an object such as {{"{request.main_column}": …}}')


def _is_pair(value: Any, request: Request) -> bool:
    """A row with no names: a text and what is said of it."""
    is_pair = isinstance(value, list) and len(value) == 2 and isinstance(value[0], str)
    return is_pair and len(request.spec.required) > 1 and request.has(Since.FIELD_LAYOUTS)


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        level = [item for item in level if isinstance(item, (dict, list))]
        if not level:
            return False
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return True


def _parse_whole(text: TextFile) -> Any:
    if sum(map(len, text.chunks())) > MAX_JSON_CHARACTERS:
        raise UserError(f"{text.name} has more than {MAX_JSON_CHARACTERS:,} characters. Save it as JSON Lines.")
    content = "".join(text.chunks())
    values, position = [], 0
    try:
        # Tools such as jq write one indented object after another.
        while start := re.compile(r"\S").search(content, position):
            value, position = _DECODER.raw_decode(content, start.start())
            values.append(value)
    except (ValueError, RecursionError) as error:
        line = f", line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise UserError(f"{text.name}{line} {_fault(error)}.") from None
    return values[0] if len(values) == 1 else values


def _is_row(value: dict[str, Any], request: Request) -> bool:
    return known_columns(list(value), request).issuperset(request.needed)


def _items(value: Any, name: str, request: Request) -> list[Any]:
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    lists = {key: item for key, item in value.items() if isinstance(item, list) and item}
    tables = [key for key, items in lists.items() if isinstance(items[0], dict)]
    of_pairs = [key for key, (first, *_) in lists.items() if _is_pair(first, request) and isinstance(first[1], dict)]
    tables = tables or of_pairs[:1]
    if len(tables) > 1:
        tables = [key for key in tables if _is_row(lists[key][0], request)] or tables
    if len(tables) > 1 and "train" not in tables:
        raise UserError(f"{name} holds several lists of rows ({listing(tables)}). Save the one to use on its own.")
    if tables:
        key = "train" if len(tables) > 1 else tables[0]
        request.tell(f'{name}: reading the list "{key}".')
        return lists[key]
    inner = list(value.values())
    if not _is_row(value, request):
        if inner and all(isinstance(item, dict) and _is_row(item, request) for item in inner):
            return inner  # Rows by id.
        if len(lists) == 1 and isinstance((texts := next(iter(lists.values())))[0], str):
            return texts
        if len(inner) == 1 and isinstance(inner[0], dict) and not _is_too_deep(value):
            return _items(inner[0], name, request)
    if inner and all(isinstance(item, dict) and item.keys() == inner[0].keys() for item in inner):  # As pandas saves.
        return [{key: column[index] for key, column in value.items()} for index in inner[0]]
    is_one_poem = request.spec.unit == "poem" and len(value) == 1
    if len(lists) == len(value) and len({len(items) for items in inner}) == 1 and not is_one_poem:
        return [dict(zip(value, cells, strict=True)) for cells in zip(*inner, strict=True)]
    return [value]
