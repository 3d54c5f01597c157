"""A schema's dates and times, against Python's calendar."""

import json
from datetime import date, datetime, time

import pytest

from hfrecipes.generate.json import accepts, completed, grammar_for
from hfrecipes.language.schemas import fault

YEARS = [*range(13), 100, 400, 1600, 1900, *range(1996, 2031), 2100, 2400, 9996, 9999]
DAYS = [f"{year:04}-{day}" for year in YEARS for day in ("01-31", "02-28", "02-29")]
DAYS += [f"2023-{month:02}-{day:02}" for month in range(14) for day in range(33)]
TIMES = ["00:00:00Z", "23:59:59.5+01:00", "10:00:60Z", "24:00:00Z"]
FORMATS = {
    "date": (date, DAYS),
    "time": (time, TIMES),
    "date-time": (datetime, [f"{day}T{each}" for day in DAYS[::4] for each in TIMES]),
}


def exists(kind, text):
    try:
        kind.fromisoformat(text)
    except ValueError:
        return False
    return True


def allows(grammar, value):
    return accepts(grammar, json.dumps(value).encode())


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_allows_just_the_dates_that_exist(name):
    (kind, texts), grammar = FORMATS[name], grammar_for({"type": "string", "format": name}, [], "")
    assert [text for text in texts if allows(grammar, text) != exists(kind, text)] == []
    assert [text for text in [*texts, "", "3 March"] if bool(fault(text, {"format": name})) == exists(kind, text)] == []


@pytest.mark.parametrize("name", ["const", "enum", "properties"])
def test_that_holds_for_a_field_with_the_name_of_a_keyword(name):
    schema = {"type": "object", "properties": {name: {"type": "string", "format": "date"}}, "minProperties": 0}
    grammar = grammar_for(schema, [], "")
    assert [allows(grammar, {name: each}) for each in ("2024-02-29", "2023-02-29")] == [True, False]


def test_that_holds_deep_in_a_schema_and_beside_a_pattern():
    day = {"type": ["string", "null"], "format": "date", "pattern": "^202"}
    fields = {"days": {"type": "array", "prefixItems": [day]}, "format": {"const": {"format": "date"}}}
    grammar = grammar_for({"type": "object", "properties": fields}, [], "")
    found = [allows(grammar, {"days": [each]}) for each in ("2024-02-29", None, "2023-02-29", "2000-02-29")]
    assert found == [True, True, False, False]
    assert allows(grammar, {"format": {"format": "date"}})


def test_a_date_that_does_not_exist_is_neither_copied_nor_filled_in():
    schema = {"type": "object", "properties": {"day": {"type": "string", "format": "date"}}, "required": ["day"]}
    copying = grammar_for(schema, ["day"], "Not 2023-02-29 but 2023-03-01.")
    assert [allows(copying, {"day": each}) for each in ("2023-02-29", "2023-03-01")] == [False, True]
    assert exists(date, json.loads("".join(completed(grammar_for(schema, [], ""), b'{"day": "000')))["day"])
    assert grammar_for(schema, ["day"], "It has no date.") is None
