"""Syllables, stress and rhyme of single words."""

import pytest

from hfrecipes.language.lexicon import pronunciations, rhymes, unknown_words, words, writable_words


def test_words_keep_inner_apostrophes_and_split_at_hyphens():
    assert words("‘Summer’s well-worn day,’ o'er _ hills—") == ["summer's", "well", "worn", "day", "o'er", "hills"]


@pytest.mark.parametrize(("word", "stress"), [("day", (1,)), ("Before", (0, 1)), ("sunlight", (1, 2))])
def test_stress_comes_from_the_lexicon(word, stress):
    assert pronunciations(word)[0].stress == stress


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("light", "night", True),
        ("sunlight", "night", True),  # a secondary stress counts
        ("sorrow", "tomorrow", True),
        ("wind", "kind", True),  # any pronunciation counts
        ("wind", "thinned", True),
        ("day’s", "ways", True),
        ("light", "Light", False),
        ("day’s", "day's", False),
        ("love", "move", False),
        ("singing", "walking", False),
        ("happy", "sea", False),
    ],
)
def test_rhyme_runs_from_the_last_stressed_vowel(first, second, expected):
    assert rhymes(first, second) is expected


@pytest.mark.parametrize(
    ("word", "syllables"),
    [("beauty's", 2), ("tatter'd", 2), ("viewest", 2), ("unbless", 2), ("frabjous", 2), ("glorpe", 1), ("1999", 5)],
)
def test_an_unlisted_word_is_estimated_and_named(word, syllables):
    assert unknown_words(f"the {word}, the {word}") == [word]
    assert pronunciations(word)[0].syllables == syllables


def test_estimates_rhyme():
    assert rhymes("deserv'd", "curved")
    assert rhymes("snight", "light")


@pytest.mark.parametrize("word", ["春风", "٣", "²", "0", "007", "100000000000", "x" * 200, "un", "straße"])
def test_any_word_has_a_syllable(word):
    assert pronunciations(word)[0].syllables >= 1


def test_a_model_is_offered_only_ordinary_listed_words():
    offered = {word.text: word for word in writable_words()}
    assert {"the", "I", "thou", "river", "don't", "Paris"} <= offered.keys()
    assert not {"st", "mr", "t", "corp", "kowalski"} & {text.lower() for text in offered}
    assert not unknown_words(" ".join(offered))
    assert not offered["the"].ends_lines
    assert offered["night"].rhymes
    assert not offered["wind"].rhymes
