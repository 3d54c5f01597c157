"""The chunked head and packing against the model's own forward, one row at a time."""

import random

import peft
import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model

import hfrecipes
from hfrecipes.api import finetune
from hfrecipes.compute import head, linear, probes
from hfrecipes.compute.packing import Layout, plan_passes, plan_rows
from hfrecipes.losses.infer import infer_loss
from hfrecipes.modeling.lora import add_adapters
from tests import tiny

LENGTHS = [40, 3, 17, 5, 29, 8, 4, 11]


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}


def assert_same_as_own_forward(model, rows, scorer):
    sums = scorer.sums(tiny.collate(rows))
    ours = gradients(model, sums.loss)
    losses, hits, counts = zip(*(tiny.naive_sums(model, row) for row in rows), strict=True)
    assert sums.examples["loss"].tolist() == pytest.approx([loss.item() for loss in losses], rel=1e-5)
    assert sums.examples["accuracy"].tolist() == list(hits)
    assert sums.examples["count"].tolist() == list(counts)
    torch.testing.assert_close(ours, gradients(model, sum(losses)), rtol=1e-3, atol=3e-4)


@pytest.mark.parametrize("family", tiny.ALL)
def test_loss_and_gradients_equal_the_models_own(family, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 640 * 7)
    model = tiny.model_for(family).train()
    scorer = infer_loss(model)()
    assert scorer.tokens.head is not None
    assert scorer.tokens.packs == (family != "bart")
    assert_same_as_own_forward(model, tiny.random_examples(family, LENGTHS), scorer)


@pytest.mark.parametrize("family", ["gemma2", "granite", "bert", "t5", "bart"])
def test_mean_loss_is_the_one_that_the_model_returns(family):
    model, batch = tiny.model_for(family), tiny.collate(tiny.random_examples(family, LENGTHS))
    sums = infer_loss(model)().sums(batch)
    assert (sums.loss / sums.examples["count"].sum()).item() == pytest.approx(model(**batch).loss.item(), rel=1e-5)


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "bert", "t5"])
def test_eager_attention_gives_the_same(family):
    model = tiny.model_for(family, attn_implementation="eager")
    assert_same_as_own_forward(model, tiny.random_examples(family, LENGTHS), infer_loss(model)())


@pytest.mark.parametrize("family", [each for each in tiny.ALL if each != "bart"])
def test_changing_one_document_of_a_pack_moves_no_other(family):
    scorer = infer_loss(tiny.model_for(family))()
    rows = tiny.random_examples(family, LENGTHS)
    batch = tiny.collate(rows)
    packed = scorer.tokens.shape.packed(batch, scorer.tokens.shape.lengths(batch))
    assert len(set(packed.example[(packed.example == 2).any(1)].flatten().tolist()) - {-1}) > 1
    before = scorer.sums(batch).examples["loss"]
    rows[2]["input_ids"] = [7] * LENGTHS[2]
    moved = (scorer.sums(tiny.collate(rows)).examples["loss"] - before).abs() > 1e-5
    assert moved.tolist() == [at == 2 for at in range(len(rows))]


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_label_smoothing_is_torchs_and_leaves_nll_alone(family):
    model, batch = tiny.model_for(family), tiny.collate(tiny.random_examples(family, LENGTHS))
    scorer = infer_loss(model)()
    smoothed = scorer.sums(batch, 0.1)
    ours = gradients(model, smoothed.loss)
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits[:, :-1].transpose(1, 2)
    expected = torch.nn.functional.cross_entropy(logits, batch["labels"][:, 1:], label_smoothing=0.1, reduction="sum")
    assert smoothed.loss.item() == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(ours, gradients(model, expected), rtol=1e-3, atol=3e-4)
    torch.testing.assert_close(smoothed.examples["nll"], scorer.sums(batch).examples["loss"])


def test_a_head_that_does_something_unknown_falls_back_to_the_models_forward():
    model = tiny.model_for("llama")
    own = model.forward

    def doubled(*args, **kwargs):
        output = own(*args, **kwargs)
        output.logits = output.logits * 2
        return output

    model.forward = doubled
    scorer = infer_loss(model)()
    assert scorer.tokens.head is None
    assert_same_as_own_forward(model, tiny.random_examples("llama", LENGTHS), scorer)


def test_a_model_that_ignores_restarting_positions_is_not_packed():
    model = tiny.model_for("llama")
    own = model.forward
    model.forward = lambda position_ids=None, **kwargs: own(**kwargs)
    scorer = infer_loss(model)()
    assert not scorer.tokens.packs
    assert_same_as_own_forward(model, tiny.random_examples("llama", LENGTHS), scorer)


@pytest.mark.parametrize(("family", "targets"), [("llama", ["q_proj"]), ("llama", ["lm_head"]), ("t5", ["q", "v"])])
def test_peft_models_give_their_own_loss(family, targets):
    model = get_peft_model(tiny.model_for(family), LoraConfig(target_modules=targets, init_lora_weights=False))
    assert_same_as_own_forward(model, tiny.random_examples(family, LENGTHS), infer_loss(model)())


def pefts_adapters_and_ours(family, dtype, spread):
    """With the same weights, of which none is zero."""
    config = LoraConfig(target_modules="all-linear", r=4, lora_alpha=12)
    model, own = (add(tiny.model_for(family).to(dtype), config) for add in (get_peft_model, add_adapters))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=spread)
    own.load_state_dict(model.state_dict())
    return model, own


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
def test_adapters_that_add_in_place_have_pefts_own_gradients(family):
    model, own = pefts_adapters_and_ours(family, torch.float32, 0.1)
    rows = tiny.random_examples(family, LENGTHS)
    assert any(type(layer).__name__ == "_AddsInPlace" for layer in own.modules())
    expected = gradients(model, sum(tiny.naive_sums(model.eval(), row)[0] for row in rows))
    found = gradients(own, infer_loss(own.eval())().sums(tiny.collate(rows)).loss)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_under_autocast_adapters_keep_no_copy_of_their_input_and_have_pefts_gradients():
    model, own = pefts_adapters_and_ours("llama", torch.bfloat16, 0.02)
    rows = tiny.random_examples("llama", LENGTHS)

    def step(model):
        kept, layer = {}, model.model.model.layers[0].mlp
        states = torch.ones(1, 500, model.config.hidden_size, dtype=torch.bfloat16)
        with torch.autocast("cpu", torch.bfloat16):
            with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.setdefault(each.data_ptr(), each), id):
                layer(states)
            loss = model(**tiny.collate(rows)).loss
        found = torch.autograd.grad(loss, [weight for weight in model.parameters() if weight.requires_grad])
        copies = sum(each.numel() == states.numel() for each in kept.values())
        return torch.cat([each.flatten() for each in found]), copies

    (expected, pefts_copies), (found, copies) = step(model), step(own)
    assert (found - expected).norm() < 0.05 * expected.norm()
    assert (copies, pefts_copies) == (1, 2)  # Its gate and its up projection read the same input.


def test_prompt_tuning_scores_only_the_real_tokens():
    model = get_peft_model(tiny.model_for("llama"), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    batch = tiny.collate(tiny.random_examples("llama", LENGTHS))
    sums = infer_loss(model)().sums(batch)
    assert sums.examples["count"].sum() == (batch["labels"][:, 1:] != -100).sum()
    batch["labels"][:, 0] = -100
    sums = infer_loss(model)().sums(batch)
    assert (sums.loss / sums.examples["count"].sum()).item() == pytest.approx(model(**batch).loss.item(), rel=1e-5)


@pytest.mark.parametrize("oddity", ["left padding", "labelled padding"])
def test_an_unusual_batch_is_scored_as_the_model_would(oddity):
    model, batch = tiny.model_for("llama"), tiny.collate(tiny.random_examples("llama", LENGTHS))
    if oddity == "left padding":
        batch = {name: values.flip(1) for name, values in batch.items()}
    else:
        batch["labels"] = batch["input_ids"].clone()
    sums = infer_loss(model)().sums(batch)
    assert (sums.loss / sums.examples["count"].sum()).item() == pytest.approx(model(**batch).loss.item(), rel=1e-5)


def test_the_head_sees_only_labelled_positions_a_chunk_at_a_time(monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 640 * 10)
    scorer, batch = infer_loss(tiny.model_for("bert"))(), tiny.collate(tiny.random_examples("bert", LENGTHS))
    sizes, finish = [], head.Head.finish
    monkeypatch.setattr(head.Head, "finish", lambda self, raw: sizes.append(len(raw)) or finish(self, raw))
    scorer.sums(batch)
    assert max(sizes) <= 10
    assert sum(sizes) == (batch["labels"] != -100).sum()


@pytest.mark.parametrize("seed", range(10))
def test_packing_keeps_every_token_and_little_padding(seed):
    rng = random.Random(seed)
    lengths = [min(256, int(rng.expovariate(1 / 60)) + 2) for _ in range(32)]
    layout = Layout.of(plan_rows([lengths], 768), lengths, torch.device("cpu"))
    assert [int((layout.example == at).sum()) for at in range(32)] == lengths
    assert (layout.example < 0).float().mean() < 0.08


@pytest.mark.parametrize("allowance", [None, 64])
def test_passes_hold_each_example_once_within_the_budget(allowance):
    rng = random.Random(0)
    sizes = [rng.randint(1, 300) for _ in range(50)]
    passes = plan_passes(sizes, 1000, allowance)
    assert sorted(at for rows in passes for at in rows) == list(range(50))
    for rows in passes:
        real, padded = sum(sizes[at] for at in rows), len(rows) * max(sizes[at] for at in rows)
        assert real <= 1000 if allowance is None else padded <= min(1000, real + allowance)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("family", ["gpt2", "llama", "bert", "t5"])
def test_onednn_inference_gives_the_models_own_logits(family, monkeypatch):
    monkeypatch.setattr(linear, "_onednn_is_faster", lambda: True)
    monkeypatch.setattr(linear, "_SMALLEST", 0)
    model, batch = tiny.model_for(family), tiny.collate(tiny.random_examples(family, LENGTHS))
    expected = model(**batch).logits
    linear.speed_up_inference(model)
    with torch.no_grad():
        torch.testing.assert_close(model(**batch).logits, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("tied", [True, False])
def test_a_head_with_a_few_rows_in_training_is_chunked(tied):
    trained = {"embed_tokens": [7, 9]} | ({} if tied else {"lm_head": [7, 9]})
    model = peft.get_peft_model(
        tiny.model_for("llama", tie_word_embeddings=tied), peft.LoraConfig(trainable_token_indices=trained)
    )
    rows, loss = tiny.random_examples("llama", [9, 14]), infer_loss(model)()
    assert loss.remarks() == []
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    found, expected = loss.sums(tiny.collate(rows)).loss.sum(), sum(tiny.naive_sums(model, row)[0] for row in rows)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, weights) for each in (found, expected)), rtol=1e-3, atol=1e-4
    )


def test_an_export_is_not_probed_again_and_scores_as_one_that_is(tiny_model, tmp_path, monkeypatch):
    score_export, holds, probed = finetune._score_export, probes.holds, []

    def watched(*args):
        monkeypatch.setattr(probes, "holds", lambda *given: probed.append(given) or holds(*given))
        return score_export(*args)

    monkeypatch.setattr(finetune, "_score_export", watched)
    rows = tiny.sample_rows("sentences.jsonl")[:40]
    settings = {"max_steps": 2, "objective.generation.max_new_tokens": 2, "disable_tqdm": True}
    run = hfrecipes.run("causal_lm", rows, model=tiny_model("gpt2"), output=tmp_path / "run", **settings)
    assert not probed
    assert run.evaluate()["loss"] == run.metrics["tuned"]["loss"] and probed
