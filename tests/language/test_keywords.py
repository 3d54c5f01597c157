"""Coverage, drawn keywords and invented numbers."""

import random

import pytest

from hfrecipes.language.keywords import covers, draw_keywords, invented_numbers, position


@pytest.mark.parametrize(
    ("text", "keyword"),
    [
        ("She catches it.", "catch"),
        ("Caught at last", "catch"),
        ("the children play", "child"),
        ("one shoe", "shoes"),
        ("two frisbees", "frisbee"),
        ("the dog’s bowl", "dog"),
        ("a dog-friendly inn", "dog"),
        ("of Stainless\n steel.", "stainless steel"),
        ("they gave up", "give up"),
        ("two T-shirts", "t-shirt"),
        ("holds 1,000 ml.", "1,000 ml"),
        ("I count to 5.", "5"),
        ("written in C++, mostly", "C++"),
        ("at O’Neill's", "O'Neill"),
        ("a cafe\u0301 here", "café"),
        ("又是春风吹", "春风"),
        ("新的iPhone很好", "iPhone"),
        ("これは猫です", "猫"),
    ],
)
def test_covered(text, keyword):
    assert covers(text, keyword)


@pytest.mark.parametrize(
    ("text", "keyword"),
    [
        ("a catalog", "cat"),
        ("a bobcat", "cat"),
        ("an apple", "Apple"),
        ("Apples", "Apple"),
        ("the sun is rising", "rose"),
        ("a thing", "the"),
        ("I won't", "win"),
        ("steel, stainless", "stainless steel"),
        ("3.5 kg", "5"),
        ("5,000 kg", "5"),
        ("11,000 ml", "1,000 ml"),
        ("cafés", "caf"),
        ("春天的风", "春风"),
        ("कमला", "कमल"),
        ("anything", " "),
        ("", "cat"),
    ],
)
def test_not_covered(text, keyword):
    assert not covers(text, keyword)


def test_exact_asks_for_the_keyword_as_written():
    assert covers("a catch", "catch", exact=True)
    assert not covers("Catch what she caught", "catch", exact=True)


def test_position_is_the_middle_of_the_first_use():
    assert position("dogs, dog!", "dog") == 0.2
    assert position("a big dog!", "dog") == 0.75
    assert position("a big dog!", "cat") is None


@pytest.mark.parametrize(
    "text",
    [
        "The children were throwing snowballs at Mr. O'Neill's windows, and they didn't stop until 1,000 broke.",
        "春风吹过美丽的西湖，我们在湖边散步，欣赏盛开的桃花。",
        "Le garçon préfère les crêpes chaudes",
    ],
)
def test_drawn_keywords_are_covered_content_words_in_seeded_order(text):
    draws = [draw_keywords(text, random.Random(seed)) for seed in range(20)]
    assert draws[0] == draw_keywords(text, random.Random(0))
    assert len(set(map(tuple, draws))) > 10
    for keywords in draws:
        assert 3 <= len(set(keywords)) == len(keywords) <= 5
        assert all(covers(text, keyword) for keyword in keywords)
        assert not {"the", "were", "and", "they", "didn", "的", "我们"} & set(keywords)


def test_drawn_keywords_are_dictionary_forms_and_names():
    assert set(draw_keywords("Dogs chased Alice.", random.Random(0))) == {"dog", "chase", "Alice"}


def test_a_long_text_gives_more_keywords_and_an_empty_one_none():
    assert len(draw_keywords(" ".join(f"word{i}" for i in range(200)), random.Random(0))) > 10
    assert draw_keywords("It is, and was not!", random.Random(0)) == draw_keywords("", random.Random(0)) == []


@pytest.mark.parametrize(
    ("output", "source", "invented"),
    [
        ("Holds 1000 ml for $2.5.", "1,000 ml, 2.50", []),
        ("Holds 100 ml, stays hot 24 hours, yes 24", "1,000 ml", ["100", "24"]),
        ("5 stars", "3.5 stars", ["5"]),
        ("Sizes 8 and 10", "sizes 8,10", []),
        ("重５００克，保修2年", "100，500", ["2"]),
    ],
)
def test_invented_numbers(output, source, invented):
    assert invented_numbers(output, source) == invented
