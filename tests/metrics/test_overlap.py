"""Coverage, BLEU and ROUGE-L against values worked out another way."""

import math
import random
from functools import cache, partial

import pytest

from hfrecipes.metrics.text import Output, text_metric


def score(name, texts, wanted, exact=False):
    """`wanted` has each text's references, or its keywords."""
    return text_metric(name, [Output(text, each, each, exact) for text, each in zip(texts, wanted, strict=True)])


all_covered, bleu, coverage, exact_match, rouge_l, set_f1 = (
    partial(score, name) for name in ("all_covered", "bleu", "coverage", "exact_match", "rouge_l", "set_f1")
)


def test_coverage_is_a_mean_of_shares():
    outputs, keywords = ["dogs ran", "a catalog of balls"], [["dog", "run"], ["cat", "ball", "sun", "sea"]]
    assert coverage(outputs, keywords) == (1 + 1 / 4) / 2
    assert all_covered(outputs, keywords) == 1 / 2
    assert coverage(outputs, keywords, exact=True) == all_covered(outputs, keywords, exact=True) == 0


def test_bleu_ignores_case_and_uses_every_reference():
    assert bleu(["A dog runs in the park."], [["Cats sleep.", "a dog runs in the park."]]) == pytest.approx(100)


def test_a_missing_reference_does_not_lift_the_brevity_penalty():
    references = [["a b c d e f g h i j k l"], ["m n o p", "q r s t"]]
    assert bleu(["a b c d", "m n o p"], references) == pytest.approx(100 * math.exp(1 - 16 / 8))


def test_chinese_is_compared_by_character():
    assert bleu(["春风吹过西湖"], [["春风吹过西山"]]) == pytest.approx(100 * (5 / 6 * 4 / 5 * 3 / 4 * 2 / 3) ** 0.25)
    assert rouge_l(["春风吹过西湖。"], [["春风吹过西山"]]) == pytest.approx(5 / 6)


def test_rouge_l_takes_the_best_reference():
    assert rouge_l(["The cat sat, down.", ""], [["dogs bark", "the cat lay down"], ["a dog"]]) == 3 / 4 / 2


def test_rouge_l_equals_the_plain_recursion():
    @cache
    def common(a, b):
        if not a or not b:
            return 0
        return 1 + common(a[1:], b[1:]) if a[0] == b[0] else max(common(a[1:], b), common(a, b[1:]))

    rng = random.Random(0)
    for _ in range(100):
        a, b = ("".join(rng.choices("wxyz", k=rng.randint(1, 12))) for _ in range(2))
        assert rouge_l([" ".join(a)], [[" ".join(b)]]) == pytest.approx(2 * common(a, b) / len(a + b))


def test_no_outputs_have_no_score_and_empty_ones_score_zero():
    for metric in (coverage, all_covered, bleu, rouge_l):
        assert (metric([], []), metric([""], [["a dog"]])) == (None, 0)


def test_exact_match_and_set_f1_take_the_closest_reference():
    outputs, references = ["Red,  blue", "red, red, green", ""], [["blue", "red, blue"], ["green, tan, grey"], ["red"]]
    assert exact_match(outputs, references) == pytest.approx(1 / 3)
    assert set_f1(outputs, references) == pytest.approx((1 + 2 / 5 + 0) / 3)
