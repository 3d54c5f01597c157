"""Reading and writing forms."""

import pytest

from hfrecipes.errors import UserError
from hfrecipes.language.forms import NAMED_FORMS, Line, parse_form


@pytest.mark.parametrize("text", [*NAMED_FORMS, "free", "free:12", "8A 6B 8A 6B", "8-9A 5 8-9A", "10A 10A iambic"])
def test_a_form_is_written_as_it_is_read(text):
    assert str(parse_form(text)) == text


def test_case_commas_and_dashes_are_forgiven():
    assert parse_form(" Sonnet ") == NAMED_FORMS["sonnet"]
    assert parse_form("8–9a, 6").lines == (Line(8, 9, "A"), Line(6, 6))


def test_only_a_repeated_letter_is_a_rhyme():
    assert parse_form("limerick").rhyme_groups == [[0, 1, 4], [2, 3]]
    assert parse_form("8A 6B 8C 6B 4 4").rhyme_groups == [[1, 3]]


@pytest.mark.parametrize("text", ["", "villanelle", "free:0", "free:x", "0A", "9-8A", "8AB", "8A B", "500", "iambic"])
def test_a_bad_form_is_refused(text):
    with pytest.raises(UserError):
        parse_form(text)


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(UserError, match="Did you mean sonnet"):
        parse_form("sonet")
