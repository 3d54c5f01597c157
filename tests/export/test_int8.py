import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

import hfrecipes
from hfrecipes.export.catalog import FORMATS
from hfrecipes.export.smoothing import smooth_inputs, smooth_weights
from hfrecipes.modeling.opening import open_model
from tests import tiny

ctranslate2 = pytest.importorskip("ctranslate2")

TEXT = "A dog runs in the park, and the children follow it home."


def with_a_large_channel(family, **config):
    """One channel grows 300 times, and the layers that read it make up for that."""
    model = tiny.model_for(family, **config).eval()
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.data * 5)
    if family == "gpt2":
        links = [(model.transformer.ln_f, [model.lm_head])]
    elif family == "t5":
        last = [block.layer[-1] for block in model.decoder.block]
        links = [(each.layer_norm, [m for n, m in each.named_modules() if ".wi" in n]) for each in last]
    else:
        links = [(each.post_attention_layernorm, [each.mlp.gate_proj, each.mlp.up_proj]) for each in model.model.layers]
    for norm, readers in links:
        norm.weight.data[0] *= 300
        for reader in readers:
            reader.weight.data[:, 0] /= 300
    return model


def saved(model, family, folder):
    for part in (model, tiny.tokenizer_for(family)):
        part.save_pretrained(folder / "model")
    return open_model(hfrecipes.Pretrained(str(folder / "model")))


def error_in_int8(spec, folder):
    """Of the tokens' log-probabilities, against fp32's."""
    tokens, scores = [spec.tokenizer.convert_ids_to_tokens(spec.tokenizer(TEXT)["input_ids"])], []
    for size in ("fp32", "int8"):
        FORMATS["ctranslate2"].write(spec, size, folder / size, chat=False)
        if spec.is_encoder_decoder:
            scores += ctranslate2.Translator(str(folder / size)).score_batch(tokens, tokens)
        else:
            scores += ctranslate2.Generator(str(folder / size)).score_batch(tokens)
    return np.abs(np.subtract(*(each.log_probs for each in scores))).mean()


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("t5", {"feed_forward_proj": "relu"}),
        ("t5", {"feed_forward_proj": "gelu"}),
        ("t5", {"feed_forward_proj": "gated-gelu"}),
        ("llama", {"mlp_bias": True}),
        ("qwen2", {}),
        ("gpt2", {}),
    ],
)
@torch.no_grad()
def test_smoothing_keeps_the_logits(tmp_path, family, config):
    model = with_a_large_channel(family, **config)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.normal_(std=0.1)
    spec = saved(model, family, tmp_path)
    ids = spec.tokenizer(TEXT, return_tensors="pt")["input_ids"]
    exact = model(ids, labels=ids).logits
    smooth_weights(model, spec)
    torch.testing.assert_close(model(ids, labels=ids).logits, exact, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["t5", "llama", "gpt2"])
def test_smoothing_rescues_small_channels_from_rounding(tmp_path, monkeypatch, family):
    spec = saved(with_a_large_channel(family, tie_word_embeddings=False), family, tmp_path)
    smoothed = error_in_int8(spec, tmp_path)
    monkeypatch.setattr("hfrecipes.export.ctranslate2.smooth_weights", lambda *_: None)
    assert smoothed < error_in_int8(spec, tmp_path) / 3


def test_the_largest_products_do_not_overflow(tmp_path):
    """Without VNNI, a processor adds two products of bytes in 16 bits. Here each has the largest of both factors."""
    model = tiny.model_for("gpt2", tie_word_embeddings=False)
    model.transformer.ln_f.weight.data[:], model.transformer.ln_f.bias.data[:] = 0, 0.1
    model.lm_head.weight.data[:] = 0
    model.lm_head.weight.data[:4] = 2
    assert error_in_int8(saved(model, "gpt2", tmp_path), tmp_path) < 1e-3


@pytest.mark.parametrize("family", ["distilbert", "t5", "llama"])
@torch.no_grad()
def test_smoothed_inputs_keep_the_logits_of_any_classifier(tmp_path, family):
    model = AutoModelForSequenceClassification.from_config(tiny.config_for(family)).eval()
    spec = saved(model, family, tmp_path)
    ids = spec.tokenizer(TEXT, return_tensors="pt")["input_ids"]
    exact = model(ids).logits
    smooth_inputs(model, spec)
    torch.testing.assert_close(model(ids).logits, exact, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_tagger_with_a_large_channel_keeps_its_logits_in_onnx(tmp_path):
    """Unsmoothed, the other channels round to 0, and the error is as large as the logits."""
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    torch.manual_seed(0)
    model = AutoModelForTokenClassification.from_config(tiny.config_for("roberta", num_hidden_layers=1)).eval()
    model.roberta.encoder.layer[-1].output.LayerNorm.weight[0] *= 300
    model.classifier.weight[:, 0] /= 300
    spec = saved(model, "roberta", tmp_path)
    (tmp_path / "int8").mkdir()
    FORMATS["onnx"].write(spec, "int8", tmp_path / "int8", chat=False)
    inputs, session = (
        spec.tokenizer(TEXT, return_tensors="pt"),
        onnxruntime.InferenceSession(tmp_path / "int8/model.onnx"),
    )
    (logits,) = session.run(None, {each.name: inputs[each.name].numpy() for each in session.get_inputs()})
    exact = model(**inputs).logits.numpy()
    assert np.linalg.norm(logits - exact) < 0.15 * np.linalg.norm(exact)
    operators = [node.op_type for node in onnx.load(tmp_path / "int8/model.onnx").graph.node]
    # The query, the key and the value share one rounding of their input.
    assert operators.count("QuantizeLinear") == operators.count("MatMulInteger") - 2
