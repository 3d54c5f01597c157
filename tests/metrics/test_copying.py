import pytest

from hfrecipes.metrics.text import copied_share


def test_words_in_a_long_run_or_a_whole_text_are_copied():
    training = ["One two three four five six seven eight nine.", "Red, blue", "春眠不觉晓，处处闻啼鸟。"]
    assert copied_share(["so two three four five six seven eight NINE ten"], training) == pytest.approx(0.8)
    assert copied_share(["one two three four five six seven ten"], training) == 0
    assert copied_share(["red blue", "red"], training) == pytest.approx(2 / 3)
    assert copied_share(["眠不觉晓处处闻啼猫狗"], training) == pytest.approx(0.8)
