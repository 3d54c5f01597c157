"""The CPU's dropout and attention against torch's own."""

import pytest
import torch
import transformers as tf
from torch.nn import functional

from hfrecipes.compute import attention, linear
from hfrecipes.compute.attention import dropout
from hfrecipes.compute.encoders import Classifier, token_states
from hfrecipes.compute.kernels import Kernels
from hfrecipes.losses.infer import infer_loss
from tests import tiny


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_keeps_its_share_and_the_mean_and_follows_torchs_seed(rate):
    torch.manual_seed(0)
    first, second = (dropout(torch.ones(1001, 333), rate) for _ in range(2))
    assert ((first == 0).float().mean(), first.mean()) == pytest.approx((rate, 1), abs=5e-3)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(rate**2, abs=5e-3)
    torch.manual_seed(0)
    assert torch.equal(dropout(torch.ones(1001, 333), rate), first)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_tiled_attention_has_torchs_values_and_gradients(causal, seed):
    torch.manual_seed(seed)
    example = torch.arange(7).repeat_interleave(torch.randint(1, 130, (7,)))
    visible = example[:, None] == example
    visible = visible.tril() if causal else visible
    key_heads = 2 if seed else 1
    inputs = [torch.randn(1, heads, len(example), 8, requires_grad=True) for heads in (4, key_heads, key_heads)]
    inputs.append(torch.randn(1, 4, *visible.shape, requires_grad=True))

    def attend():
        output = functional.scaled_dot_product_attention(
            *inputs[:3], inputs[3].masked_fill(~visible, -torch.inf), enable_gqa=key_heads > 1
        )
        return output, torch.autograd.grad(output.sin().sum(), inputs)

    with Kernels(tiny.model_for("gpt2")):
        found = attend()
    assert "Tiled" in found[0].grad_fn.name()
    torch.testing.assert_close(found, attend(), atol=2e-5, rtol=1e-4)
    assert sum(visible[tile].numel() for tile in attention.plan_tiles(visible)) < visible.numel() / 2


@pytest.mark.parametrize("family", ["gpt2", "llama", "distilbert", "t5"])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_under_autocast_the_loss_and_gradient_are_the_models_own(family, weights):
    rows, model = tiny.random_examples(family, [9, 70, 120]), tiny.model_for(family).train()
    embeddings = model.get_input_embeddings().weight
    expected = sum(tiny.naive_sums(model, row)[0] for row in rows)
    (gradient,) = torch.autograd.grad(expected, embeddings)
    scorer = infer_loss(model.to(weights))()
    with torch.autocast("cpu"):
        loss = scorer.sums(tiny.collate(rows)).loss
    loss.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=5e-3)
    assert (embeddings.grad - gradient).norm() < 0.08 * gradient.norm()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("family", ["gpt2", "llama", "distilbert", "t5"])
def test_products_through_onednn_give_the_models_own_gradients(family, monkeypatch):
    rows, model = tiny.random_examples(family, [9, 30]), tiny.model_for(family).train()
    weights = [weight for name, weight in model.named_parameters() if "k_lin.bias" not in name]
    expected = torch.autograd.grad(sum(tiny.naive_sums(model, row)[0] for row in rows), weights)
    monkeypatch.setattr(linear, "_onednn_is_faster", lambda: True)
    monkeypatch.setattr(linear, "_SMALLEST", 0)
    infer_loss(model)().sums(tiny.collate(rows)).loss.backward()
    for weight, gradient in zip(weights, expected, strict=True):
        assert (weight.grad - gradient).norm() < 1e-3 * gradient.norm()


def test_attention_dropout_has_the_gradient_of_what_it_computed():
    inputs = [torch.randn(1, 1, 6, 3, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    tiles = [attention.Tile(slice(0, 3), slice(0, 4)), attention.Tile(slice(3, 6), slice(2, 6))]

    def attend(*inputs):
        torch.manual_seed(0)
        return attention.TiledAttention.apply(*inputs, torch.zeros(1, 1, 6, 6).double(), tiles, 0.5, 0.3)

    assert torch.autograd.gradcheck(attend, inputs)


def test_dropout_under_activation_checkpointing_is_recomputed_with_the_same_masks():
    batch = tiny.collate(tiny.random_examples("gpt2", [9, 20]))
    model = tiny.model_for("gpt2", resid_pdrop=0.3, attn_pdrop=0.3).double().train()
    getattr(model, f"{tiny.CHECKPOINTING}_enable")()
    scorer, bias = infer_loss(model)(), model.transformer.h[0].attn.c_attn.bias

    def loss(step):
        torch.manual_seed(0)
        bias.data[70] += step
        return scorer.sums(batch).loss

    loss(0).backward()
    assert bias.grad[70].item() == pytest.approx((loss(1e-2) - loss(-2e-2)).item() / 2e-2, rel=2e-2)


def watch_feed_forward(body):
    """In the latest pass: the (rows, length) of the first layer, and how many positions the last one computed."""
    seen = {}
    first, last = body.encoder.layer[0].intermediate, body.encoder.layer[-1].intermediate
    first.register_forward_hook(lambda _, inputs, output: seen.update(shape=output.shape[:2]))
    last.register_forward_hook(lambda _, inputs, output: seen.update(computed=int(output.any(2).sum())))
    return seen


@pytest.mark.parametrize(("kind", "computed"), [("Sequence", 3), ("Token", 44)])
def test_a_classifier_is_packed_and_its_last_layer_runs_only_where_the_head_reads(kind, computed):
    model = getattr(tf, f"BertFor{kind}Classification")(tiny.config_for("bert")).eval()
    batch = tiny.collate(tiny.random_examples("bert", [9, 30, 5]))
    expected = model(batch["input_ids"], batch["attention_mask"]).logits
    seen = watch_feed_forward(model.bert)
    logits = Classifier(model).logits(batch)
    assert seen == {"shape": (1, 44), "computed": computed}
    real = batch["attention_mask"].bool() if kind == "Token" else ...
    torch.testing.assert_close(logits[real], expected[real], atol=1e-5, rtol=1e-4)


def test_a_masked_models_last_layer_runs_only_at_the_masks():
    model, batch = tiny.model_for("bert"), tiny.collate(tiny.random_examples("bert", [9, 30, 5]))
    seen = watch_feed_forward(model.bert)
    infer_loss(model)().sums(batch)
    assert seen == {"shape": (1, 44), "computed": (batch["labels"] != -100).sum()}


def test_an_encoder_is_packed_also_once_a_trainer_has_prepared_it_for_bf16(tmp_path):
    body, batch = tiny.model_for("bert").bert, tiny.collate(tiny.random_examples("bert", [9, 30, 5]))
    trainer = tf.Trainer(body, tf.TrainingArguments(tmp_path, bf16=True, use_cpu=True))
    seen = watch_feed_forward(trainer.accelerator.prepare_model(body))
    ((_, states),) = token_states(body, batch, 100)
    assert (seen["shape"], states.shape[:2]) == ((1, 44), (3, 30))
