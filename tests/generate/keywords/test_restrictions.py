"""Required words, banned words and a length hold together, or the request is refused before decoding."""

import json
import random
import re

import pytest
from transformers import GenerationConfig

from hfrecipes.constraints import KeywordProcessor, Restrictions
from hfrecipes.errors import UserError
from hfrecipes.generate.keywords.processor import refusal
from hfrecipes.generate.keywords.search import search
from tests.generate.keywords.test_guarantee import (
    DECODERS,
    KINDS,
    PROMPTS,
    encode,
    generate,
    has,
    prefer,
    tokenizer_of,
)
from tests.generate.keywords.test_guarantee import tiny_model as opinionated_model

REQUIRED = ["cat", "catalog", "catch", "ball", "stainless steel", "Apple", "1,000 ml", "5"]
BANNED = {
    "cat": "cat(s|ted|ting)?",
    "ball": "ball(s|ed|ing)?",
    "the": "the",
    "a": "a",
    "steel": "steel(s|ed|ing)?",
    "the dog": r"the\W+dog(s|ged|ging)?",
    "s": "s",
}


def random_request(kind, seed):
    """The model longs for the banned words, or to stop at once, or never to write a space."""
    rng, tokenizer = random.Random(f"{kind} {seed}"), tokenizer_of(kind)
    model = opinionated_model(rng.choice(["gpt2", "llama", "t5", "bart"]), tokenizer, seed)
    keywords, avoid = rng.sample(REQUIRED, rng.randint(1, 3)), rng.sample(sorted(BANNED), rng.randint(0, 4))
    longed = tokenizer.encode(" " + " ".join(avoid), add_special_tokens=False)
    prefer(model, rng.choice([longed, longed, [1], tokenizer.convert_tokens_to_ids(["s"]), []]))
    fewest = rng.randint(1, 8)
    words = rng.choice([None, (fewest, fewest), (fewest, fewest + 3)]) if avoid else (fewest, fewest + 1)
    return model, tokenizer, keywords, Restrictions(avoid, words), rng.randint(16, 40)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("decoder", [*DECODERS, "search"])
@pytest.mark.slow_except("^(greedy|beams|search)-bpe", "^sampling-sentencepiece", "bans-characters")
def test_all_three_hold_or_the_request_is_refused(kind, decoder):
    met = 0
    for seed in range(8):
        model, tokenizer, keywords, asked, budget = random_request(kind, len(decoder) + 10 * seed)
        if refusal(tokenizer, keywords, budget, restrictions=asked):
            with pytest.raises(UserError):
                KeywordProcessor(tokenizer, [keywords], budget, restrictions=[asked])
            continue
        if decoder == "search":
            config = GenerationConfig(num_beams=2, num_return_sequences=2, max_new_tokens=budget)
            ids = search(model, tokenizer, encode(tokenizer, PROMPTS[:1]), [keywords], config, restrictions=[asked])
            texts = tokenizer.batch_decode(ids, skip_special_tokens=True)
        else:
            processor = KeywordProcessor(tokenizer, [keywords], budget, restrictions=[asked])
            texts = generate(model, tokenizer, PROMPTS[:1], processor, max_new_tokens=budget, **DECODERS[decoder])
        for text in texts[:1] if "beams" in decoder else texts:  # Plain `generate` fills up with dead beams.
            assert all(has(text, keyword) for keyword in keywords), (text, keywords)
            for word in asked.avoid:
                assert not re.search(rf"(?<![^\W_]){BANNED[word]}(?![^\W_])", text, re.IGNORECASE), (text, word)
            if asked.words and text.isascii():
                assert asked.words[0] <= len(text.split()) <= asked.words[1], (text, asked)
        met += 1
    assert met >= 2


@pytest.mark.parametrize(
    ("keywords", "asked", "budget", "reason"),
    [
        (["stainless steel"], Restrictions(["Steel"]), 50, "cannot be written without"),
        (["cat", "stainless steel"], Restrictions(words=2), 50, "alone are 3 words"),
        (["cat"], Restrictions(words="30-40"), 20, "max_new_tokens is 20"),
        (["catalog"], Restrictions(["cat"], 1), 20, None),
    ],
)
def test_only_the_impossible_is_refused(keywords, asked, budget, reason):
    found = refusal(tokenizer_of("bpe"), keywords, budget, restrictions=asked)
    assert reason in found if reason else found is None


@pytest.mark.parametrize("words", ["0", "9-8", "many", "5000", 2.5])
def test_a_length_that_makes_no_sense_is_refused(words):
    with pytest.raises(UserError, match="--words"):
        Restrictions(words=words)


def test_the_command_keeps_them_and_other_recipes_refuse_them(cli, tiny_model):
    model = ["--model", tiny_model("t5")]
    out = cli("generate", "keywords2text", *model, "dog, ball", "--avoid", "the, a", "--words", "7", "--json").out
    text = json.loads(out)["output"]
    assert len(text.split()) == 7
    assert has(text, "ball")
    assert "--avoid and --words are for" in cli("generate", "text2text", *model, "dog", "--words", "7").err
