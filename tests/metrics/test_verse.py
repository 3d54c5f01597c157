"""The verse metrics, on poems small enough to count."""

from hfrecipes.metrics.text import Output, text_metric

RATES = ("form_valid", "syllable_accuracy", "rhyme_accuracy", "metre_accuracy")


def rates(poems, form="4A 4A iambic"):
    return [text_metric(name, [Output(poem, requirements=[form]) for poem in poems]) for name in RATES]


def test_rates_count_lines():
    poems = ["The day is done\nBelow the sun", "Morning is here\nBelow the pale moon"]
    assert rates(poems) == [1 / 2, 3 / 4, 1 / 2, 3 / 4]


def test_stopping_early_costs():
    assert rates(["The day is done"]) == [0, 1 / 2, 0, 1 / 2]
    assert rates([""]) == [0, 0, 0, 0]


def test_a_rate_that_no_form_asks_for_is_none():
    assert rates(["a poem"], "free") == [None] * 4
    assert rates(["a poem"], "free:1") == [1, None, None, None]
    assert rates(["a poem"], "3") == [1, 1, None, None]


def test_distinct_pools_words_but_pairs_stay_inside_a_poem():
    poems = [Output("The sea, the sea"), Output("the sky")]
    assert text_metric("distinct_1", poems) == 3 / 6
    assert text_metric("distinct_2", poems) == 3 / 4
    assert text_metric("distinct_2", [Output("")]) == 0
