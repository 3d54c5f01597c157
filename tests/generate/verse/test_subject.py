import random

import pytest
import torch

from hfrecipes.constraints import Verse
from hfrecipes.generate.verse.processor import Subjects
from tests import tiny

POEM = {"text": "The harbour sleeps\nbeneath the moon"}


@pytest.mark.parametrize("title", [None, "XVIII", "Sonnet 18", "Untitled"])
def test_a_poem_whose_title_says_nothing_is_given_its_own_words(title):
    drawn = Verse(subject="title").complete(POEM | {"title": title}, random.Random(0))["title"]
    assert set(drawn.split(", ")) <= {"Harbour", "Sleep", "Moon"}
    assert Verse(subject="title").complete(POEM | {"title": "Night"}, random.Random(0)) is None


def test_the_subject_is_raised_until_it_is_written_and_the_prompts_words_are_banned():
    tokenizer = tiny.tokenizer_for("gpt2")
    tokenizer.add_tokens(["Form"])
    word = tokenizer.encode(" lighthouse")
    subjects = Subjects(tiny.model_for("gpt2"), tokenizer, ["The Lighthouse", ""], 0)
    scores = subjects.steer(torch.zeros(4, 640), [0, 0, 0, 1], [[], word[:1], word, []])
    assert scores[:2].argmax(1).tolist() == word[:2]
    assert scores[2, word[0]] == scores[3].max() == 0
    assert scores[:, tokenizer.convert_tokens_to_ids("Form")].isinf().all()
