"""The verse metrics, on poems small enough to count."""

from hfrecipes.language.forms import parse_form
from hfrecipes.metrics import text

RATES = (text.form_valid, text.syllable_accuracy, text.rhyme_accuracy, text.metre_accuracy)
FORM = parse_form("4A 4A iambic")


def test_rates_count_lines():
    poems = ["The day is done\nBelow the sun", "Morning is here\nBelow the pale moon"]
    assert [rate(poems, [FORM] * 2) for rate in RATES] == [1 / 2, 3 / 4, 1 / 2, 3 / 4]


def test_stopping_early_costs():
    assert [rate(["The day is done"], [FORM]) for rate in RATES] == [0, 1 / 2, 0, 1 / 2]
    assert [rate([""], [FORM]) for rate in RATES] == [0, 0, 0, 0]


def test_a_rate_that_no_form_asks_for_is_none():
    assert [rate(["a poem"], [parse_form("free")]) for rate in RATES] == [None] * 4
    assert [rate(["a poem"], [parse_form("free:1")]) for rate in RATES] == [1, None, None, None]
    assert [rate(["a poem"], [parse_form("3")]) for rate in RATES] == [1, 1, None, None]


def test_distinct_pools_words_but_pairs_stay_inside_a_poem():
    poems = ["The sea, the sea", "the sky"]
    assert text.distinct_1(poems) == 3 / 6
    assert text.distinct_2(poems) == 3 / 4
    assert text.distinct_2([""]) == 0
