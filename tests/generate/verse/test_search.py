"""The default search keeps the guarantee, and its tree of drafts computes what separate sequences would."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from hfrecipes.generate.verse.plan import VerseRequest, broken
from hfrecipes.generate.verse.search import DraftTree, can_branch, search
from tests.generate.verse.test_processor import KINDS, REQUESTS, tokenizer_of

SHAPE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.3}
GROUPED = {"num_key_value_heads": 1, "intermediate_size": 16, "head_dim": 8}


def tiny_model(kind="llama", size=512, **settings):
    torch.manual_seed(0)
    shape = SHAPE | (GROUPED if kind not in ("gpt2", "bloom") else {}) | settings
    config = AutoConfig.for_model(kind, vocab_size=size, bos_token_id=1, eos_token_id=1, pad_token_id=0, **shape)
    return AutoModelForCausalLM.from_config(config).eval()


def write(model, tokenizer, requests, seed=0, **settings):
    prompts = ["The sea" + " and the sea" * row for row in range(len(requests))]
    torch.manual_seed(seed)
    config = GenerationConfig(**{"max_new_tokens": 90, **settings})
    poems = search(model, tokenizer, tokenizer(prompts, return_tensors="pt", padding=True), requests, config)
    assert len(poems) == len(requests) * settings.get("num_return_sequences", 1)
    for index, poem in enumerate(poems):
        assert poem.index(tokenizer.eos_token_id) == len(poem) - 1 < config.max_new_tokens
        assert broken(tokenizer.decode(poem[:-1]), requests[index * len(requests) // len(poems)]) == []
    return poems


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow_except("sentencepiece")
def test_each_sample_keeps_its_rows_form(kind):
    requests = [REQUESTS[index] for index in (3, 13, 5, 9, 12)]
    write(tiny_model(), tokenizer_of(kind), requests, do_sample=True, top_p=0.9, num_return_sequences=2)


@pytest.mark.parametrize(
    "settings",
    [{}, {"num_beams": 2}, {"do_sample": True, "repetition_penalty": 1.3}, {"do_sample": True, "top_k": 1}],
)
def test_other_settings_keep_the_form(settings):
    write(tiny_model(), tokenizer_of("bpe"), [VerseRequest("3A 3A"), VerseRequest("free:2")], **settings)


def test_the_seed_decides_the_poem():
    model, tokenizer, requests = tiny_model(), tokenizer_of("bpe"), [VerseRequest("4A 4A")]
    first, again, other = (write(model, tokenizer, requests, seed, do_sample=True) for seed in (1, 1, 2))
    assert first == again != other


def test_an_adapter_model_is_searched():
    model = get_peft_model(tiny_model(), LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]))
    assert can_branch(model, 100)
    write(model, tokenizer_of("bpe"), [VerseRequest("3A 3A")], do_sample=True)


def test_a_model_that_cannot_branch_is_sampled_plainly():
    assert not can_branch(tiny_model("gemma2", sliding_window=16), 100)
    model = tiny_model("bloom")
    assert not can_branch(model, 100)
    write(model, tokenizer_of("bpe"), [VerseRequest("3A 3A")], do_sample=True)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen2", "gemma2", "granite"])
@torch.no_grad()
def test_a_draft_sees_only_its_prompt_its_poem_and_its_ancestors(kind):
    model = tiny_model(kind)
    assert can_branch(model, 100)
    texts = [[5, 6, 7], [8]]
    ids = torch.tensor([[5, 6, 7], [0, 0, 8]])
    tree = DraftTree(model, {"input_ids": ids, "attention_mask": (ids > 0).long()})
    tips = [((), []), ((), [])]  # each row's path, and the tokens along it
    for step in range(12):
        # Rows differ in width and finish their lines at different steps, so the cache is compacted in mid-line.
        tokens = [[10 + step, 30 + step, 50 + step], [70 + step, 90 + step]]
        paths, logits = tree.feed([[(tips[row][0], token) for token in tokens[row]] for row in (0, 1)])
        for row, place in ((0, 1), (1, 4)):
            tips[row] = paths[place], [*tips[row][1], tokens[row][1]]
            alone = model(torch.tensor([texts[row] + tips[row][1]])).logits[0, -1]
            torch.testing.assert_close(logits[place], alone, atol=1e-4, rtol=1e-4)
            if step % (2 + row) == 1:
                tree.accept(row, tips[row][0])
                texts[row], tips[row] = texts[row] + tips[row][1], ((), [])
