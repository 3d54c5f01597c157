"""Whatever a model prefers, and however it is decoded, the keywords are there."""

import random
import re
from functools import cache

import pytest
import torch
from transformers import (
    BartConfig,
    BartForConditionalGeneration,
    GenerationConfig,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    T5Config,
    T5ForConditionalGeneration,
)

from hfrecipes.errors import UserError
from hfrecipes.generate.keywords.processor import KeywordProcessor, refusal
from hfrecipes.generate.keywords.search import search
from hfrecipes.language.keywords import position
from tests.generate import tiny_tokenizers

KINDS = ["bpe", "sentencepiece", "characters"]
# The check shares nothing with the package: each keyword has its accepted forms written out.
PATTERNS = {
    "cat": "(?i:cat(s|ted|ting)?)",
    "catalog": "(?i:catalog(s|ed|ing|ged|ging)?)",
    "catch": "(?i:catch(es|ing)?|caught)",
    "ball": "(?i:ball(s|ed|ing)?)",
    "steel": "(?i:steel(s|ed|ing)?)",
    "stainless steel": r"(?i:stainless\s+steel(s|ed|ing)?)",
    "bye bye": r"(?i:byes?\s+byes?)",
    "t-shirt": "(?i:t-shirts?)",
    "Apple": "Apple",
    "C++": r"C\+\+",
    "1,000 ml": r"(?<!\d[.,])1,000\s+ml",
    "5": r"(?<!\d[.,])5(?![.,]\d)",
    "春风": "春风",
    "西湖": "西湖",
    "明月": "明月",
}


def has(text, keyword):
    before = "(?<![A-Za-z0-9])" if keyword[0].isascii() else ""
    after = "(?![A-Za-z0-9])" if keyword[-1].isascii() and keyword[-1].isalnum() else ""
    return re.search(f"{before}(?:{PATTERNS[keyword]}){after}", text) is not None


@cache
def tokenizer_of(kind):
    return getattr(tiny_tokenizers, kind)()


def tiny_model(family, tokenizer, seed=0, width=None):
    """A random model with strong opinions. Its head is wider than the tokenizer."""
    torch.manual_seed(seed)
    ids = {"vocab_size": width or len(tokenizer) + 9, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    if family == "gpt2":
        model = GPT2LMHeadModel(GPT2Config(n_embd=16, n_layer=1, n_head=2, initializer_range=0.7, **ids))
    elif family == "llama":
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = LlamaForCausalLM(LlamaConfig(initializer_range=0.7, **sizes, **ids))
    elif family == "t5":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        model = T5ForConditionalGeneration(T5Config(decoder_start_token_id=0, **sizes, **ids))
    else:
        sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
        config = BartConfig(d_model=16, init_std=0.7, decoder_start_token_id=1, forced_eos_token_id=1, **sizes, **ids)
        model = BartForConditionalGeneration(config)
    return model.eval()


def prefer(model, tokens, by=30.0):
    bias = torch.zeros(model.config.vocab_size)
    bias[list(tokens)] = by
    model.lm_head.register_forward_hook(lambda module, arguments, logits: logits + bias)


def encode(tokenizer, prompts):
    return tokenizer(prompts, padding=True, return_tensors="pt", return_token_type_ids=False)


def generate(model, tokenizer, prompts, processor, **settings):
    inputs = encode(tokenizer, prompts)
    ids = model.generate(**inputs, logits_processor=[processor], **settings)
    new = ids[:, 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1] :]
    return tokenizer.batch_decode(new, skip_special_tokens=True)


def searched(model, tokenizer, prompts, keywords, **settings):
    ids = search(model, tokenizer, encode(tokenizer, prompts), keywords, GenerationConfig(**settings))
    return tokenizer.batch_decode(ids, skip_special_tokens=True)


def assert_covered(texts, keywords, copies=1):
    assert len(texts) == len(keywords) * copies
    for index, text in enumerate(texts):
        assert all(has(text, keyword) for keyword in keywords[index // copies]), (text, keywords[index // copies])
        assert "\ufffd" not in text


def least_budget(tokenizer, keywords):
    return next(budget for budget in range(1, 200) if refusal(tokenizer, keywords, budget) is None)


def random_case(kind, seed):
    """A model with a random obsession, and keyword rows with a budget that leaves the hardest little or no room."""
    rng = random.Random(f"{kind} {seed}")
    tokenizer = tokenizer_of(kind)
    model = tiny_model(rng.choice(["gpt2", "llama", "t5", "bart"]), tokenizer, seed)
    everything = range(model.config.vocab_size)
    spoilers = tokenizer.convert_tokens_to_ids(list("as5.,'t"))
    prefer(model, rng.choice([[], [1], [0, 2], spoilers, everything[-9:], rng.sample(everything, 12)]))
    keywords = [rng.sample(sorted(PATTERNS), rng.randint(1, 3)) for _ in range(3)]
    budget = max(least_budget(tokenizer, row) for row in keywords) + rng.choice([0, 0, 1, 2, 4, 9])
    return model, tokenizer, keywords, budget


PROMPTS = ["The dog", "A boy threw the ball; bye bye, stainless steel", "I"]
DECODERS = {
    "greedy": {},
    "sampling": {"do_sample": True, "top_k": 0, "temperature": 3.0, "num_return_sequences": 4},
    "narrow sampling": {"do_sample": True, "top_k": 2, "top_p": 0.3, "repetition_penalty": 2.0},
    "beams": {"num_beams": 3, "num_return_sequences": 3},
    "sampled beams": {"num_beams": 2, "do_sample": True},
    "bans": {"num_beams": 2, "no_repeat_ngram_size": 1, "forced_eos_token_id": 1, "remove_invalid_values": True},
}
SEEDS = 5


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize("kind", KINDS)
def test_the_processor_covers_every_keyword(kind, decoder):
    settings = DECODERS[decoder]
    for seed in range(SEEDS):
        model, tokenizer, keywords, budget = random_case(kind, seed * len(DECODERS) + list(DECODERS).index(decoder))
        processor = KeywordProcessor(tokenizer, keywords, budget)
        texts = generate(model, tokenizer, PROMPTS, processor, max_new_tokens=budget, **settings)
        assert_covered(texts, keywords, settings.get("num_return_sequences", 1))


@pytest.mark.parametrize("decoder", ["greedy", "sampling", "beams", "bans"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_search_covers_every_keyword(kind, decoder):
    settings = DECODERS[decoder]
    for seed in range(SEEDS):
        model, tokenizer, keywords, budget = random_case(
            kind, 9999 - seed * len(DECODERS) - list(DECODERS).index(decoder)
        )
        texts = searched(model, tokenizer, PROMPTS, keywords, max_new_tokens=budget, **settings)
        assert_covered(texts, keywords, settings.get("num_return_sequences", 1))


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_that_shuns_keywords_does_not_get_them_in_a_pile(kind):
    tokenizer, keywords = tokenizer_of(kind), ["cat", "ball", "Apple"]
    model = tiny_model("t5", tokenizer)
    model.lm_head.weight.data *= 0.1
    prefer(model, tokenizer.encode(" the the"), by=3.0)
    [text] = generate(
        model, tokenizer, ["I"], KeywordProcessor(tokenizer, [keywords], 60), max_new_tokens=60, min_new_tokens=60
    )
    first, _, last = sorted(position(text, keyword) for keyword in keywords)
    assert first < 0.4 and last - first > 0.25, text


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5", "bart"])
def test_a_row_does_not_depend_on_its_batch(family):
    tokenizer = tiny_tokenizers.bpe()
    model = tiny_model(family, tokenizer)
    tokenizer.padding_side = "right" if model.config.is_encoder_decoder else "left"
    prefer(model, [1], by=6.0)  # Rows then end at different steps.
    keywords = [["cat"], ["ball", "西湖", "catch"], []]
    settings = {"num_beams": 2, "max_new_tokens": 14, "no_repeat_ngram_size": 2, "repetition_penalty": 1.3}
    rows = list(zip(PROMPTS, keywords, strict=True))
    alone = [searched(model, tokenizer, [prompt], [row], **settings)[0] for prompt, row in rows]
    assert searched(model, tokenizer, PROMPTS, keywords, **settings) == alone

    def greedy(prompts, lists):
        return generate(model, tokenizer, prompts, KeywordProcessor(tokenizer, lists, 14), max_new_tokens=14)

    assert greedy(PROMPTS, keywords) == [greedy([prompt], [row])[0] for prompt, row in rows]


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_one_processor_serves_calls_with_prompts_of_different_lengths(family):
    tokenizer, keywords = tokenizer_of("sentencepiece"), [["cat", "Apple"]]
    model, processor = tiny_model(family, tokenizer), KeywordProcessor(tokenizer, keywords, 8)
    for prompt in ["The dog", "The dog runs across the field with a cat and an Apple", "I", "The dog"]:
        assert_covered(generate(model, tokenizer, [prompt], processor, max_new_tokens=8), keywords)


@pytest.mark.parametrize("favourite", [1, 300])
def test_a_call_may_continue_the_output_of_the_last(favourite):
    tokenizer, keywords = tokenizer_of("bpe"), [["cat", "ball"]]
    model, processor = tiny_model("gpt2", tokenizer), KeywordProcessor(tokenizer, keywords, 12)
    prefer(model, [favourite])
    ids = encode(tokenizer, ["I"])["input_ids"]
    for _ in range(2):
        start = ids.shape[1]
        ids = model.generate(ids, attention_mask=torch.ones_like(ids), logits_processor=[processor], max_new_tokens=12)
        assert_covered(tokenizer.batch_decode(ids[:, start:], skip_special_tokens=True), keywords)


def test_a_head_wider_than_the_tokenizer_writes_only_real_tokens():
    tokenizer = tokenizer_of("characters")
    model = tiny_model("gpt2", tokenizer, width=128)
    prefer(model, range(len(tokenizer), 128))
    processor = KeywordProcessor(tokenizer, [["cat"]], 10)
    ids = model.generate(**encode(tokenizer, ["I"]), logits_processor=[processor], max_new_tokens=10)
    assert ids.max() < len(tokenizer) and has(tokenizer.decode(ids[0, 1:]), "cat")


@pytest.mark.parametrize("kind", KINDS)
def test_a_keyword_wins_over_an_ngram_ban(kind):
    tokenizer, keywords = tokenizer_of(kind), [["bye bye"]]
    model, settings = tiny_model("gpt2", tokenizer), {"max_new_tokens": 16, "no_repeat_ngram_size": 1}
    processor = KeywordProcessor(tokenizer, keywords, 16)
    assert_covered(generate(model, tokenizer, ["Bye bye"], processor, **settings), keywords)
    assert_covered(searched(model, tokenizer, ["Bye bye"], keywords, **settings), keywords)


def test_an_end_token_that_the_tokenizer_does_not_name_waits_too():
    tokenizer, keywords = tokenizer_of("characters"), [["cat"]]
    model, newline = tiny_model("gpt2", tokenizer), tokenizer.convert_tokens_to_ids("\n")
    prefer(model, [2, newline])
    settings = {"max_new_tokens": 20, "eos_token_id": [2, newline]}
    processor = KeywordProcessor(tokenizer, keywords, 20, eos_token_id=newline)
    assert_covered(generate(model, tokenizer, ["I"], processor, **settings), keywords)
    assert_covered(searched(model, tokenizer, ["I"], keywords, **settings), keywords)


def test_sampled_beams_repeat_an_output_where_the_budget_allows_only_one():
    tokenizer = tokenizer_of("characters")
    settings = {"do_sample": True, "num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 5}
    assert searched(tiny_model("gpt2", tokenizer), tokenizer, ["I"], [["Apple"]], **settings) == ["Apple"] * 3


def test_a_forced_start_token_is_kept():
    tokenizer = tokenizer_of("bpe")
    config = GenerationConfig(max_new_tokens=8, num_beams=2, forced_bos_token_id=2)
    [ids] = search(tiny_model("bart", tokenizer), tokenizer, encode(tokenizer, ["I"]), [["cat"]], config)
    assert ids[0] == 2 and has(tokenizer.decode(ids, skip_special_tokens=True), "cat")


def test_exact_accepts_no_inflection():
    tokenizer = tokenizer_of("sentencepiece")
    model = tiny_model("gpt2", tokenizer)
    prefer(model, tokenizer.encode("caught"))
    for exact in (False, True):
        processor = KeywordProcessor(tokenizer, [["catch"]], 12, exact=exact)
        [text] = generate(model, tokenizer, ["I"], processor, max_new_tokens=12)
        assert ("catch" in text.split()) == exact


def test_the_search_ranks_by_the_likelihood_of_the_model():
    tokenizer = tokenizer_of("bpe")
    model, inputs = tiny_model("llama", tokenizer), encode(tokenizer, ["The dog"])
    prefer(model, [1], by=8.0)
    start, lengths = inputs["input_ids"].shape[1], []
    for penalty in (0.0, 2.0):
        config = GenerationConfig(max_new_tokens=10, num_beams=4, num_return_sequences=4, length_penalty=penalty)
        outputs = search(model, tokenizer, inputs, [["cat", "ball"]], config)
        scores = []
        for ids in outputs:
            assert 1 not in ids[:-1] and (ids[-1] == 1 or len(ids) == 10)
            logits = model(torch.cat([inputs["input_ids"], torch.tensor([ids])], dim=1)).logits[0, start - 1 : -1]
            scores.append(logits.log_softmax(-1)[range(len(ids)), ids].sum().item() / len(ids) ** penalty)
        assert scores == sorted(scores, reverse=True) and len(set(map(tuple, outputs))) == 4
        lengths.append(len(outputs[0]))
    assert lengths[0] < lengths[1]


@pytest.mark.parametrize(
    "setting", [{"no_repeat_ngram_size": 1}, {"repetition_penalty": 1e9}, {"suppress_tokens": [300]}]
)
def test_the_search_honours_settings_against_a_favourite_token(setting):
    tokenizer = tokenizer_of("sentencepiece")
    model, inputs = tiny_model("t5", tokenizer), encode(tokenizer, ["I"])
    prefer(model, [300], by=12.0)
    [free] = search(model, tokenizer, inputs, [["cat"]], GenerationConfig(max_new_tokens=8))
    [held] = search(model, tokenizer, inputs, [["cat"]], GenerationConfig(max_new_tokens=8, **setting))
    assert free.count(300) > 1 >= held.count(300)


def test_an_impossible_request_is_refused_with_the_reason():
    tokenizer = tokenizer_of("characters")
    assert "cannot write the keyword '鲸鱼'" in refusal(tokenizer, ["cat", "鲸鱼"], 50)
    assert "need 8 tokens, but max_new_tokens is 7" in refusal(tokenizer, ["cat", "ball"], 7)
    assert refusal(tokenizer, ["cat", "ball"], 8) is None
    with pytest.raises(UserError, match="鲸鱼"):
        KeywordProcessor(tokenizer, [["cat"], ["鲸鱼"]], 50)


def test_repeats_blanks_and_a_keyword_inside_another_cost_nothing():
    tokenizer = tokenizer_of("characters")
    keywords = ["steel", "stainless steel", " ", "stainless steel"]
    assert least_budget(tokenizer, keywords) == len("stainless steel")


def test_misuse_is_named():
    tokenizer = tokenizer_of("characters")
    model = tiny_model("gpt2", tokenizer)
    with pytest.raises(UserError, match="not one string"):
        KeywordProcessor(tokenizer, ["cat", "ball"], 20)
    with pytest.raises(UserError, match="built for 2 rows, and got 3"):
        generate(model, tokenizer, PROMPTS, KeywordProcessor(tokenizer, [["cat"], ["ball"]], 9), max_new_tokens=9)
    with pytest.raises(UserError, match="prompt_lookup_num_tokens"):
        searched(model, tokenizer, ["I"], [["cat"]], max_new_tokens=9, prompt_lookup_num_tokens=3)
