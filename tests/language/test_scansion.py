"""Checking poems against forms, and labelling them."""

import json
import os
from pathlib import Path

import pytest

from hfrecipes.language.forms import METRES, faults, measure, parse_form, readings

COUPLET = "The day is done, and slowly comes the night,\nAnd all the stars above the hill are bright."
BALLAD = """The wind is cold upon the hill,
The snow is on the lane,
And all the fields are lying still,
And waiting for the rain."""
HAIKU = "An old silent pond\nA frog jumps into the pond\nSplash! Silence again"


@pytest.mark.parametrize(
    ("poem", "form"), [(COUPLET, "couplet"), (BALLAD, "8A 6B 8A 6B"), (HAIKU, "haiku"), ("So\nmuch depends", "free:2")]
)
def test_a_poem_keeps_the_form_it_is_labelled_with(poem, form):
    assert str(measure(poem)) == form
    assert faults(poem, parse_form(form)) == []


def test_blank_lines_indents_and_rules_are_ignored():
    assert faults(COUPLET.replace("\n", "\r\n\n * * *\n    ") + "\n", parse_form("couplet")) == []


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("all the stars", "stars", "line 2 has 8 syllables, not 10"),
        ("above the hill", "over the hill", "line 2 is not iambic"),
        ("are bright", "are blue", "line 2 ends in 'blue', which does not rhyme with 'night' (line 1)"),
        ("are bright", "at night", "line 2 ends in 'night', which does not rhyme with 'night' (line 1)"),
        ("bright.", "bright.\nAmen", "the poem has 3 lines, not 2"),
    ],
)
def test_each_fault_is_named_once(old, new, fault):
    assert faults(COUPLET.replace(old, new), parse_form("couplet")) == [fault]


def test_three_lines_must_share_one_sound():
    assert faults("wind\nkind\nmind", parse_form("1A 1A 1A")) == []
    assert faults("wind\nkind\nthinned", parse_form("1A 1A 1A"))


def test_an_empty_poem_is_never_valid():
    assert faults(" \n", parse_form("free")) == ["the poem has no lines"]
    assert str(measure("")) == "free"


def test_labels_forgive_feminine_endings_and_eye_rhymes():
    poem = "The day is done, and all that I can love\nIs fading where the evening shadows move."
    longer = "The day is done, and all the light is going,\nAnd over all the hill the wind is blowing."
    for text in (poem, longer):
        assert str(measure(text)) == "couplet"
        assert faults(text, parse_form("couplet"))


def test_real_sonnets_are_labelled_sonnet():
    path = Path(os.environ.get("HFRECIPES_DATA", "missing")) / "sonnets" / "sonnets.jsonl"
    if not path.exists():
        pytest.skip("HFRECIPES_DATA does not hold the sonnets")
    rows = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    others = [row["title"] for row in rows if str(measure("\n".join(row["lines"]))) != "sonnet"]
    # These have 15 lines, 12 lines, and eight syllables a line.
    assert others == ["Sonnet XCIX", "Sonnet CXXVI", "Sonnet CXLV"]


@pytest.mark.parametrize(
    ("line", "metre"),
    [
        ("The ploughman homeward plods his weary way", "iambic"),
        ("Once upon a midnight dreary", "trochaic"),
        ("And his cohorts were gleaming in purple and gold", "anapaestic"),
        ("This is the forest primeval", "dactylic"),
    ],
)
def test_a_famous_line_has_its_own_metre_and_no_other(line, metre):
    assert [name for name in METRES if readings(line, name)] == [metre]
