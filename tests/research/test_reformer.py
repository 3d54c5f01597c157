import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

import hfrecipes
from hfrecipes.research.reformer.model import ReformerModelWithLMHead, reformer_config, start_copying
from tests import tiny
from tests.tasks.helpers import SCRATCH


def build(dropout=0.0):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "vocab_size": 50, "max_position_embeddings": 512}
    return ReformerModelWithLMHead(reformer_config(dropout, num_hidden_layers=2, initializer_range=0.2, **sizes))


def tokens(length, seed=0):
    return torch.randint(3, 50, (1, length), generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("position", [0, 70, 200])
def test_a_position_has_no_gradient_to_later_embeddings(position):
    model = build().train()
    embeddings = model.get_input_embeddings()(tokens(320)).detach().requires_grad_()
    model(inputs_embeds=embeddings).logits[0, position].square().sum().backward()
    assert embeddings.grad[0, position].any()
    assert not embeddings.grad[0, position + 1 :].any()


def test_later_tokens_move_earlier_logits_only_beyond_two_chunks():
    model = build().eval()
    for length, leaks in ((128, False), (320, True)):
        first = tokens(length)
        second = torch.cat([first[:, :100], tokens(length - 100, seed=1)], dim=1)
        assert torch.allclose(model(first).logits[:, :100], model(second).logits[:, :100], atol=1e-4) != leaks


def test_cached_decoding_of_a_padded_batch_equals_the_librarys_forward():
    model, rows = build().eval(), [tokens(110), tokens(30, seed=1)]
    ids = torch.cat([rows[0], torch.nn.functional.pad(rows[1], (80, 0))])
    options = {"max_new_tokens": 12, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    found = model.generate(ids, attention_mask=(ids > 0).long(), **options)
    plain = tf.ReformerModelWithLMHead(model.config).eval()
    plain.load_state_dict(model.state_dict())
    for at, row in enumerate(rows):
        whole = torch.cat([row, found.sequences[at : at + 1, -12:-1]], dim=1)
        expected = plain(whole, use_cache=False).logits[0, -12:]
        torch.testing.assert_close(torch.stack(found.logits)[:, at], expected, atol=1e-3, rtol=1e-3)


def test_dropout_is_replayed_in_the_backward_pass_and_is_fresh_each_step():
    model, ids = build(0.3).double().train(), tokens(128)
    weight, seeds = model.reformer.encoder.layers[0].feed_forward.dense.dense.bias, []

    def loss():
        torch.manual_seed(5)
        return model(ids).logits.square().mean()

    loss().backward()
    sides = []
    for step in (1e-5, -2e-5):
        weight.data[0] += step
        sides.append(loss().item())
    assert weight.grad[0].item() == pytest.approx((sides[0] - sides[1]) / 2e-5, rel=1e-3)
    for _ in range(4):
        model(ids).logits.sum().backward()
        seeds += [
            seed for layer in model.reformer.encoder.layers for seed in (layer.attention_seed, layer.feed_forward_seed)
        ]
    assert len(set(seeds)) == 16


@pytest.mark.slow
def test_a_seeded_run_repeats_and_so_do_its_samples(tmp_path):
    rows = [{"text": "".join(row["lines"]) * 4} for row in tiny.sample_rows("ci.jsonl")[:6]]
    settings = SCRATCH | {"model.dropout": 0.1, "max_steps": 4, "objective.metrics": "", "disable_tqdm": True}
    settings |= {"objective.generation.max_new_tokens": 20}
    runs = [
        hfrecipes.run("keywords2text_reformer", rows, eval_data=rows, output=tmp_path / name, **settings)
        for name in "ab"
    ]
    first, second = (load_file(run.path / "model" / "model.safetensors") for run in runs)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    keyword = rows[0]["text"][:2]
    texts = [[each.output for each in run.generate(keyword, samples=2, seed=1)] for run in runs]
    assert texts[0] == texts[1] and len(set(texts[0])) == 2
    assert all(keyword in text for text in texts[0])


def test_a_new_model_goes_on_with_a_word_that_it_has_seen():
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "vocab_size": 500, "max_position_embeddings": 128}
    model = ReformerModelWithLMHead(reformer_config(0.0, num_hidden_layers=4, **sizes)).eval()
    twice = (torch.randperm(490)[:30] + 10).repeat(2)[None]

    def copied():
        return float((model(twice).logits[0, 31:-1].argmax(1) == twice[0, 32:]).float().mean())

    assert copied() < 0.1
    start_copying(model)
    assert copied() > 0.7
