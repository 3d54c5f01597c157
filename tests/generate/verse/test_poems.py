"""Verse through the command line, from a model with random weights."""

import json

import pytest

from hfrecipes.language.forms import faults, parse_form


@pytest.fixture
def poem(cli, tiny_model):
    return lambda *words: cli("generate", "poetry", "--model", tiny_model("llama"), "--seed", "0", *words)


def test_a_poem_is_printed_alone_and_keeps_its_form_and_start(poem):
    result = poem("The Sea", "--form", "8A 8A", "--start", "The tide")
    assert result.out.startswith("The tide")
    assert faults(result.out, parse_form("8A 8A")) == []
    assert poem("The Sea", "--form", "8A 8A", "--start", "The tide").out == result.out


def test_a_template_is_read_from_a_file_and_its_estimates_are_stated(poem, tmp_path):
    (tmp_path / "draft.txt").write_bytes("The _ glorpish _\r\n  _ _ and café\r\n".encode("utf-16"))
    result = poem("--form", "6 6", "--template", "draft.txt")
    first, second = result.out.splitlines()
    assert (first.split()[0], first.split()[2], second[:2], second[-8:]) == ("The", "glorpish", "  ", "and café")
    assert "estimated: glorpish (2)" in result.err


def test_a_template_that_breaks_its_form_is_refused(poem):
    for template in ("one _ line", "an unbelievably extraordinary _\n_ _\n_"):
        result = poem("--form", "haiku", "--template", template)
        assert (result.code, result.out) == (2, "")
        assert "line" in result.err.lower()


def test_free_verse_has_the_lines_asked_for_and_free_enforces_nothing(poem):
    written = json.loads(poem("--form", "free:3", "--max-new-tokens", "30", "--json").out)
    assert (faults(written["output"], parse_form("free:3")), written["status"]) == ([], "ok")
    free = json.loads(poem("--form", "haiku", "--free", "--max-new-tokens", "5", "--json").out)
    assert faults(free["output"], parse_form("haiku"))


def test_an_output_that_breaks_its_constraint_is_never_a_success(poem, monkeypatch):
    from hfrecipes.generate.verse import search as verse_search

    monkeypatch.setattr(verse_search, "search", lambda *_: [[300, 2]])
    written = json.loads(poem("--form", "haiku", "--json").out)
    assert (written["status"], written["output"]) == ("refused", "")
