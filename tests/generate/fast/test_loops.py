"""The fast loops against the library's own `generate`."""

import random
from collections import Counter
from unittest.mock import Mock

import pytest
import torch
from transformers import GenerationConfig

from hfrecipes.compute.batch import pad, top_k
from hfrecipes.compute.linear import speed_up_inference
from hfrecipes.generate.engine import TorchEngine, decode
from hfrecipes.generate.fast.stepper import completed, open_stepper
from tests import tiny

ENDS = list(range(2, 640, 25))  # So that rows end at many different steps.
SEARCHES = [
    {},
    {"num_beams": 4},
    {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0.6},
    {"num_beams": 2, "early_stopping": True},
    {"num_beams": 3, "early_stopping": "never", "length_penalty": 2.0},
]


def prompts_of(lengths, shared=0):
    rng = random.Random(0)
    start = rng.choices(range(6, 600), k=shared)
    return [start + rng.choices(range(6, 600), k=length) for length in lengths]


def batch_of(model, prompts):
    left = not model.config.is_encoder_decoder
    masks = [[1] * len(prompt) for prompt in prompts]
    return {"input_ids": pad(prompts, 1, left=left), "attention_mask": pad(masks, 0, left=left)}


def alone(model, prompts, config):
    outputs = []
    for prompt in prompts:
        start = 1 if model.config.is_encoder_decoder else len(prompt)
        for ids in model.generate(**batch_of(model, [prompt]), generation_config=config)[:, start:].tolist():
            ends = [at + 1 for at, token in enumerate(ids) if token in config.eos_token_id]
            outputs.append(ids[: min(ends, default=None)])
    return outputs


def is_fast(model, prompts, config):
    with torch.no_grad():
        return open_stepper(model, prompts, completed(config, model.generation_config)) is not None


@pytest.mark.parametrize("search", SEARCHES, ids=str)
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("granite", {}),
        ("gemma2", {"sliding_window": 512, "attn_implementation": "eager"}),
        ("t5", {}),
        ("t5", {"feed_forward_proj": "gated-gelu"}),
    ],
)
@pytest.mark.slow_except("^(llama|t5)")
def test_a_batch_gets_what_generate_writes_for_each_prompt_alone(family, changes, search):
    model, prompts = tiny.model_for(family, **changes), prompts_of([1, 9, 4, 140, 17], shared=5)
    config = GenerationConfig(max_new_tokens=30, eos_token_id=ENDS, pad_token_id=1, **search)
    assert is_fast(model, prompts, config)
    assert decode(model, None, batch_of(model, prompts), config) == alone(model, prompts, config)


@pytest.mark.parametrize("family", ["qwen2", "t5"])
def test_long_beams_outlive_the_cache_being_compacted(family):
    model, prompts = tiny.model_for(family), prompts_of([3, 8])
    config = GenerationConfig(max_new_tokens=90, eos_token_id=[2], pad_token_id=1, num_beams=5)
    found = decode(model, None, batch_of(model, prompts), config)
    assert found == alone(model, prompts, config) and len(found[0]) > 60


@pytest.mark.parametrize("beams", [1, 3])
def test_repeats_are_banned_as_generate_bans_them(beams):
    model, prompts = tiny.model_for("t5"), prompts_of([3, 8])
    settings = {"max_new_tokens": 20, "eos_token_id": [2], "pad_token_id": 1, "num_beams": beams}
    model.lm_head.weight.data[1] = 0  # `generate` counts the start token as written.
    config = GenerationConfig(**settings, no_repeat_ngram_size=2)
    found = decode(model, None, batch_of(model, prompts), config)
    assert found == alone(model, prompts, config) != alone(model, prompts, GenerationConfig(**settings))


def test_packed_weights_write_the_same():
    model, prompts = tiny.model_for("llama", hidden_size=256, intermediate_size=256), prompts_of([3, 8, 5])
    config = GenerationConfig(max_new_tokens=10, eos_token_id=[2], pad_token_id=1, num_beams=2)
    expected = alone(model, prompts, config)
    speed_up_inference(model)
    assert decode(model, None, batch_of(model, prompts), config) == expected


@pytest.mark.parametrize(
    ("family", "changes", "settings"),
    [
        ("gemma2", {}, {}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 0}, {}),
        ("bart", {}, {}),
        ("llama", {}, {"repetition_penalty": 1.5}),
        ("llama", {}, {"min_new_tokens": 9}),
    ],
)
def test_what_the_loops_do_not_cover_goes_to_generate(family, changes, settings):
    model, prompts = tiny.model_for(family, **changes), prompts_of([6, 6])
    config = GenerationConfig(max_new_tokens=12, eos_token_id=ENDS, pad_token_id=1, **settings)
    assert not is_fast(model, prompts, config)
    assert decode(model, None, batch_of(model, prompts), config) == alone(model, prompts, config)


def test_a_model_that_mixes_tokens_outside_attention_fails_the_probe():
    model = tiny.model_for("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda _, given, output: output.cumsum(1))
    assert not is_fast(model, prompts_of([4]), GenerationConfig(max_new_tokens=4, eos_token_id=[2], pad_token_id=1))


@pytest.mark.parametrize("settings", [{"top_k": 5, "temperature": 0.5}, {"top_k": 0, "top_p": 0.1}, {"top_p": 0.3}])
def test_samples_follow_the_distribution_of_generate(settings):
    model, prompts = tiny.model_for("llama"), prompts_of([4])
    config = GenerationConfig(max_new_tokens=1, eos_token_id=[2], pad_token_id=1, do_sample=True, **settings)
    scored = model.generate(
        **batch_of(model, prompts), generation_config=config, output_scores=True, return_dict_in_generate=True
    )
    shares, config.num_return_sequences = scored.scores[0][0].softmax(0), 4000
    torch.manual_seed(0)
    counts = Counter(ids[0] for ids in decode(model, None, batch_of(model, prompts), config))
    assert counts.keys() == set(shares.nonzero()[:, 0].tolist())
    assert max(abs(count / 4000 - shares[token]) for token, count in counts.items()) < 0.03


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_watcher_sees_each_step_and_ends_only_its_own_row(family):
    model, prompts, seen = tiny.model_for(family), prompts_of([4, 7]), []
    config = GenerationConfig(max_new_tokens=8, eos_token_id=[2], pad_token_id=1)

    def watcher(ids):
        seen.append(list(ids))
        return len(ids) == 3

    first, second = alone(model, prompts, config)
    assert decode(model, None, batch_of(model, prompts), config, stops=[watcher, None]) == [first[:3], second]
    assert seen == [first[:1], first[:2], first[:3]]


@pytest.mark.parametrize("size", [100, 5120, 5201])
def test_top_k_equals_topk(size):
    scores = torch.randn(7, size, generator=torch.Generator().manual_seed(0))
    scores[0, -3:] += 9
    for found, expected in zip(top_k(scores, 8), scores.topk(8), strict=True):
        assert torch.equal(found, expected)


def test_an_engine_decodes_by_the_config_alone_whatever_the_models_own_search():
    model, prompts = tiny.model_for("t5").eval(), prompts_of([4, 7])
    config = GenerationConfig(max_new_tokens=8, eos_token_id=[1], decoder_start_token_id=0)
    expected = alone(model, prompts, config)
    model.generation_config.update(do_sample=True, bad_words_ids=[expected[0][:1]], no_repeat_ngram_size=1)
    assert TorchEngine(model, Mock(pad_id=1, is_encoder_decoder=True)).generate(prompts, config) == expected
    assert model.generation_config.do_sample
