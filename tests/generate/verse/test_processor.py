"""Whatever a model prefers, the poem keeps its form."""

import random
from functools import cache

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from hfrecipes.errors import UserError
from hfrecipes.generate.verse.plan import VerseRequest, broken
from hfrecipes.generate.verse.processor import VerseProcessor, refusal, token_budget
from hfrecipes.language.forms import verses
from hfrecipes.language.lexicon import unknown_words, words
from tests.generate import tiny_tokenizers

KINDS = ["bpe", "sentencepiece", "characters"]
REQUESTS = [
    VerseRequest("couplet"),
    VerseRequest("limerick"),
    VerseRequest("haiku"),
    VerseRequest("7A 8A trochaic"),
    VerseRequest("7A 4A 5-6 dactylic", start="Merrily"),
    VerseRequest("6A 4A 7-9 anapaestic", template="_ _ _ the _\n_ _ _\n_ a _ _ _"),
    VerseRequest("limerick", start="Morning is breaking over us all\nThere"),
    VerseRequest("4A 3B 1 4A 2-3B iambic"),
    VerseRequest("couplet", start="The wind"),
    VerseRequest("couplet", start="The day is done, and slowly comes the night"),
    VerseRequest("couplet", start="The day is done, and slowly comes the"),
    VerseRequest("3A 4 3A", start="Frabjous day!\n  And so,"),
    VerseRequest("couplet", template="The _ is _, and _ _ _ the _,\n\n  _ all the stars above the _ are bright."),
    VerseRequest("4A 4A", template="__ _\n_-_ '_'!"),
    VerseRequest("4A 4A", template="_ _ wind\nthe _ _"),
    VerseRequest("2A 4A", start="Good night", template="and _ _"),
    VerseRequest(template="A _ of _\n_"),
    VerseRequest("free:3"),
    VerseRequest("free:1"),
    VerseRequest("free:3", start="So much\n\ndepends"),
    VerseRequest("free:2", start="So much\ndepends\n"),
    VerseRequest("2 3", start="So much\n- - -"),
]


@cache
def tokenizer_of(kind):
    return getattr(tiny_tokenizers, kind)()


def tiny_model(tokenizer, seed=0, extra=0):
    torch.manual_seed(seed)
    size, end = len(tokenizer) + extra, tokenizer.eos_token_id
    config = GPT2Config(
        vocab_size=size, n_embd=16, n_layer=1, n_head=2, initializer_range=0.5, bos_token_id=end, eos_token_id=end
    )
    return GPT2LMHeadModel(config).eval()


def generate(model, tokenizer, processor, prompts, budget, **settings):
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    output = model.generate(
        **inputs, logits_processor=[processor], max_new_tokens=budget, pad_token_id=tokenizer.pad_token_id, **settings
    )
    new = output[:, inputs["input_ids"].shape[1] :]
    assert (new == tokenizer.eos_token_id).any(dim=1).all()
    return tokenizer.batch_decode(new, skip_special_tokens=True)


def walk(tokenizer, request, budget, seed):
    """A poem from scores that keep one random taste throughout, which is harder on a constraint than noise."""
    generator = torch.Generator().manual_seed(seed)
    taste = 5 * torch.randn(1, len(tokenizer), generator=generator)
    processor, ids = VerseProcessor(tokenizer, [request], budget), torch.zeros(1, 1, dtype=torch.long)
    for _ in range(budget):
        token = processor(ids, taste + torch.randn(taste.shape, generator=generator)).argmax(dim=1, keepdim=True)
        if token == tokenizer.eos_token_id:
            return tokenizer.decode(ids[0, 1:])
        ids = torch.cat([ids, token], dim=1)
    pytest.fail(f"No end token after {tokenizer.decode(ids[0, 1:])!r}")


def least_budget(tokenizer, request):
    return int(refusal(tokenizer, request, 1).split()[5])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow_except("bpe")
def test_any_budget_that_is_accepted_is_enough(kind):
    tokenizer = tokenizer_of(kind)
    for seed, request in enumerate([*REQUESTS, VerseRequest("sonnet")]):
        least = least_budget(tokenizer, request)
        assert refusal(tokenizer, request, least - 1)
        for budget in (least, least + 1 + seed, token_budget(tokenizer, request)):
            poem = walk(tokenizer, request, budget, seed + budget)
            assert broken(poem, request) == [], (request, budget, poem)


@pytest.mark.parametrize("kind", KINDS)
def test_a_poem_with_words_blanked_can_be_filled_again(kind):
    tokenizer, chance = tokenizer_of(kind), random.Random(0)
    for seed, form in enumerate(["quatrain", "limerick", "couplet"]):
        lines = map(words, verses(walk(tokenizer, form, token_budget(tokenizer, form), seed)))
        template = "\n".join(" ".join(chance.choice([word, "_"]) for word in line) for line in lines)
        request = VerseRequest(form, template)
        assert broken(walk(tokenizer, request, least_budget(tokenizer, request) + 3 * seed, seed), request) == []


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_sample": True, "top_k": 3, "top_p": 0.5, "num_return_sequences": 2},
        {"num_beams": 3, "num_return_sequences": 2},
        {"num_beams": 2, "do_sample": True},
        {"no_repeat_ngram_size": 1, "repetition_penalty": 2.0, "min_new_tokens": 89},
    ],
    ids=["greedy", "sampling", "beams", "sampled beams", "bans"],
)
def test_plain_generate_keeps_each_rows_form(kind, settings):
    tokenizer, requests = tokenizer_of(kind), [REQUESTS[index] for index in (0, 7, 9, 15)]
    # The head is wider than the tokenizer.
    model, processor = tiny_model(tokenizer, extra=28), VerseProcessor(tokenizer, requests, 90)
    poems = generate(model, tokenizer, processor, ["The sea", "a", "The light of day", "dog"], 90, **settings)
    for index, poem in enumerate(poems):
        assert broken(poem, requests[index * len(requests) // len(poems)]) == [], poem


def test_one_processor_serves_calls_with_prompts_of_any_length():
    tokenizer = tokenizer_of("characters")
    model, processor = tiny_model(tokenizer), VerseProcessor(tokenizer, ["3A 3A"], 40)
    (first,) = generate(model, tokenizer, processor, ["sea"], 40)
    for prompt in [f"sea{first}<eos>", "se", "sea" + "a" * (len(first) + 1)]:
        assert broken(generate(model, tokenizer, processor, [prompt], 40)[0], "3A 3A") == []


def test_greedy_poems_are_the_same_together_and_alone():
    tokenizer = tokenizer_of("bpe")
    model, prompts, forms = tiny_model(tokenizer), ["a", "The light of day will fade"], ["haiku", "couplet"]
    together = generate(model, tokenizer, VerseProcessor(tokenizer, forms, 80), prompts, 80)
    for prompt, form, poem in zip(prompts, forms, together, strict=True):
        assert generate(model, tokenizer, VerseProcessor(tokenizer, [form], 80), [prompt], 80) == [poem]


@pytest.mark.parametrize("kind", KINDS)
def test_words_are_whole_and_no_line_is_repeated(kind):
    poem = walk(tokenizer_of(kind), "2 2 2 2 2 2 2 2", 200, seed=1)
    assert unknown_words(poem) == []
    assert len({words(line)[-1] for line in verses(poem)}) == 8


def test_free_verse_leaves_the_model_alone_after_its_start():
    tokenizer = tokenizer_of("characters")
    processor = VerseProcessor(tokenizer, [VerseRequest(start="So")], 50)
    ids = [0]
    for token in [*tokenizer("So 42 qzx,\n\n  春风")["input_ids"], tokenizer.eos_token_id]:
        assert processor(torch.tensor([ids]), torch.zeros(1, len(tokenizer)))[0, token] == 0
        ids.append(token)


@pytest.mark.parametrize(
    ("asked", "reason"),
    [
        (VerseRequest("sonet"), "Unknown form"),
        (VerseRequest("couplet", template="_ _"), "has 1 line, but the form has 2"),
        (VerseRequest("3", start="one\ntwo"), "The start has 2 lines"),
        (VerseRequest("3", start="one two three four"), "has 4 syllables, but the form asks for 3"),
        (VerseRequest("3 3", start="one\ntwo"), "Line 1, 'one', has 1 syllable, but"),
        (VerseRequest("3", template="_ _ _ _"), "at least 4 syllables"),
        (VerseRequest("30", template="the _"), "cannot be filled"),
        (VerseRequest("couplet", start="Morning"), "is not iambic"),
        (VerseRequest("2A 2A", template="_ day\n_ night"), "'day' and 'night' do not rhyme"),
        (VerseRequest("2A 2A", template="_ day\n_ day"), "does not rhyme with itself"),
        (VerseRequest("3A 3A", template="_ _\nan orange"), "Too few words rhyme with 'orange'"),
        (VerseRequest("1A 1A", template="_ing\n_"), "stands for a whole word"),
        (VerseRequest("haiku", start="..."), "neither a word nor"),
        (VerseRequest("haiku", start="Café"), "cannot write 'é'"),
        (VerseRequest("sonnet"), "max_new_tokens is 100"),
        (VerseRequest("free:60"), "max_new_tokens is 100"),
    ],
)
def test_an_impossible_request_is_refused_with_the_reason(asked, reason):
    tokenizer = tokenizer_of("characters")
    assert reason in refusal(tokenizer, asked, 100)
    with pytest.raises(UserError):
        VerseProcessor(tokenizer, ["haiku", asked], 100)


def test_a_batch_of_the_wrong_size_is_refused():
    tokenizer = tokenizer_of("characters")
    with pytest.raises(UserError, match="built for 2 rows, and got 3"):
        VerseProcessor(tokenizer, ["haiku"] * 2, 100)(torch.zeros(3, 1, dtype=torch.long), torch.zeros(3, 200))


@pytest.mark.parametrize(
    ("poem", "asked", "kept"),
    [
        ("A cup of tea", VerseRequest(template="A _ of _"), True),
        ("A big cup of tea", VerseRequest(template="A _ of _"), False),
        ("A cup of tea\nand more", VerseRequest(template="A _ of _"), False),
        ("The sun, too", VerseRequest(start="The sun"), True),
        ("The sunset", VerseRequest(start="The sun"), False),
        ("The sun sets", VerseRequest(start="The sun\n"), False),
        ("The sun sets", VerseRequest("4", start="The sun"), False),
    ],
)
def test_a_finished_poem_is_checked_from_its_text(poem, asked, kept):
    assert (broken(poem, asked) == []) is kept
