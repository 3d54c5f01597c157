"""The default search keeps the guarantee, and its tree of drafts computes what separate sequences would."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from hfrecipes.generate.fast.causal import WAIT, CausalStepper, length_groups
from hfrecipes.generate.fast.stepper import can_step, completed
from hfrecipes.generate.verse.plan import VerseRequest, broken
from hfrecipes.generate.verse.search import search
from tests.generate.verse.test_processor import KINDS, REQUESTS, tokenizer_of

SHAPE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.3}
GROUPED = {"num_key_value_heads": 1, "intermediate_size": 16, "head_dim": 8}


def tiny_model(kind="llama", size=512, **settings):
    torch.manual_seed(0)
    shape = SHAPE | (GROUPED if kind not in ("gpt2", "bloom") else {}) | settings
    config = AutoConfig.for_model(kind, vocab_size=size, bos_token_id=1, eos_token_id=1, pad_token_id=0, **shape)
    return AutoModelForCausalLM.from_config(config).eval()


def can_branch(model, length):
    return can_step(model, [[5]], completed(GenerationConfig(max_new_tokens=length), model.generation_config))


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
    model = get_peft_model(tiny_model(), LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"])).eval()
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
    capped = {"attn_logit_softcapping": 0.1, "attn_implementation": "eager"} if kind == "gemma2" else {}
    model = tiny_model(kind, **capped)
    assert can_branch(model, 100)
    texts = [[5, 6, 7], [8]]
    stepper, tips = CausalStepper(model, texts), [0, 1]
    for step in range(40):  # Long enough for the cache to be compacted.
        # Rows differ in width, and at times go on from a draft that has waited.
        fed = [(0, WAIT), (0, 10 + step), (0, 60 + step), (0, 110 + step), (1, WAIT), (1, 160 + step), (1, 210 + step)]
        logits = stepper.step(*torch.tensor([(tips[row], token) for row, token in fed]).T)
        for row, waiting, place, output in ((0, 0, 2, 1), (1, 4, 6, 4)):
            longer = [*texts[row], fed[place][1]]
            if step % 5 == 4:
                alone = model(torch.tensor([longer])).logits[0, -1]
                torch.testing.assert_close(logits[output], alone, atol=1e-4, rtol=1e-4)
            tips[row], texts[row] = (waiting, texts[row]) if step % (2 + row) == 1 else (place, longer)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2"])
@torch.no_grad()
def test_one_long_prompt_among_short_ones_changes_no_logits(kind):
    model = tiny_model(kind)
    model.set_attn_implementation("eager")  # The default may leave out Gemma's cap on the scores.
    texts = [[5, 6, *torch.randint(2, 512, (length,)).tolist()] for length in (3, 400, 20, 1, 140, 7, 390, 2, 2, 9, 4)]
    assert length_groups(list(map(len, texts))).tolist() == [1, 0, 1, 1, 1, 1, 0, 1, 1, 1, 1]
    stepper = CausalStepper(model, texts)
    found, grown = stepper.logits, texts
    # The long ones branch, then wait, then end.
    for parents, tokens in [
        ([0, 1, 1, 4, 6], [9, 10, 11, 12, 13]),
        ([0, 2, 3], [9, WAIT, 8]),
        ([1, 2], [7, 8]),
        ([1], [9]),
    ]:
        alone = torch.stack([model(torch.tensor([text])).logits[0, -1] for text in grown])
        torch.testing.assert_close(found, alone, atol=1e-4, rtol=1e-4)
        found = stepper.step(torch.tensor(parents), torch.tensor(tokens))
        texts = [texts[at] + [token] * (token != WAIT) for at, token in zip(parents, tokens, strict=True)]
        grown = [text for text, token in zip(texts, tokens, strict=True) if token != WAIT]
    torch.testing.assert_close(found[0], model(torch.tensor(grown)).logits[0, -1], atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_drafts_are_stepped_on_the_models_device():
    stepper = CausalStepper(tiny_model().to("meta"), [[5, 6, 7], [5, 8], [5, 9]])
    logits = stepper.step(torch.tensor([0, 0, 0]), torch.tensor([WAIT, 10, 11]))
    assert (logits.device.type, logits.shape) == ("meta", (2, 512))
