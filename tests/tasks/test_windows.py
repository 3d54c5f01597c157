import itertools

import pytest

from hfrecipes.tasks.windows import even_size, sentence_pieces, sliding_windows, text_windows


def test_sliding_windows_own_each_token_once_and_stop_at_the_end():
    for tokens, size, stride in itertools.product(range(1, 25), range(1, 8), range(1, 8)):
        if stride > size:
            continue
        found = sliding_windows(tokens, size, stride)
        assert [token for window in found for token in window.own] == list(range(tokens))
        assert [window.read.start for window in found] == [at * stride for at in range(len(found))]
        assert all(window.own and set(window.own) <= set(window.read) and len(window.read) <= size for window in found)


def test_even_windows_are_the_fewest_and_leave_no_stub():
    assert [len(window.read) for window in sliding_windows(101, even_size(101, 50), even_size(101, 50))] == [34, 34, 33]


@pytest.mark.parametrize("joint", [" ", ", ", "", "。"])
def test_text_windows_fit_and_hold_every_word(joint):
    words = [f"w{number}x" * (1 + number % 3) for number in range(300)]
    found = text_windows(joint.join(words), 120, len)
    assert max(map(len, found)) <= 120
    assert all(any(word in window for window in found) for word in words)
    assert sum(map(len, found)) < 2 * len(joint.join(words))
    assert text_windows(" short ", 120, len) == [" short "]


def test_pieces_follow_sentences_and_text_without_them_is_cut_into_windows():
    def count(text):
        return len(text.split())

    text = (
        'Hi. Dear all,\nIt was "very late." My card was\nnot in the post! 好。 ' + "My card was\nnot in the post! " * 9
    )
    expected = ["Hi. Dear all,", 'It was "very late."', "My card was\nnot in the post!", "好。"]
    assert sentence_pieces(text, 4, 10, count) == expected
    words = [str(number) for number in range(100)]
    found = sentence_pieces(" ".join(words), 4, 10, count)
    assert max(map(count, found)) <= 8
    assert {word for piece in found for word in piece.split()} == set(words)
