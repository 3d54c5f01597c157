"""Rounds a model to int8 for CTranslate2, after moving its largest activations into its weights.

That is SmoothQuant, by Xiao and others (2022). A token's channels share one int8 scale. A few of them can be a
thousand times the rest, which would round to 0.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hfrecipes.export.base import INT8_STEPS, INT8_WEIGHT_STEPS
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.recipe.catalog import bundled_rows

SENTENCES = 32  # The large channels are much the same for any text.

Links = Iterator[tuple[nn.Module, list[nn.Linear]]]
"""Each layer that scales the input of others channel by channel, with those others."""


@torch.no_grad()
def quantize(converted: Any) -> None:
    """What a converter has loaded, in place. Its own rounding takes all eight bits."""
    from ctranslate2.specs.model_spec import visit_spec

    head = converted.decoder.projection.weight

    def round_weight(layer: Any, name: str, weight: Any) -> None:
        if name.endswith("/weight") and hasattr(layer, "weight_scale"):
            is_lookup = "/embeddings" in name and weight.data_ptr() != head.data_ptr()
            steps = INT8_STEPS if is_lookup else INT8_WEIGHT_STEPS
            layer.weight_scale = steps / weight.abs().amax(1).clamp(min=1e-12)
            layer.weight = (weight * layer.weight_scale[:, None]).round().to(torch.int8)

    visit_spec(converted, round_weight)


@torch.no_grad()
def smooth(model: Any, spec: ModelSpec) -> None:
    """In place, if its family is known. In floating point, the model computes what it did before."""
    if not (links := _LINKS.get(model.config.model_type)):
        return
    peaks = _input_peaks(model, spec)
    for source, readers in links(model):
        peak = peaks[readers[0]]
        if not peak.any():
            continue
        weights = [reader.weight for reader in readers]
        rows = nn.functional.normalize(torch.cat(weights).abs(), torch.inf)
        scale = (peak.clamp(min=peak[peak > 0].median()) / rows.amax(0).clamp(min=1e-3)).sqrt()
        scale /= scale.median()
        for own in source.parameters():
            own.div_(scale if own.dim() == 1 else scale[:, None])
        for weight in weights:
            weight.mul_(scale)


def _t5_links(model: Any) -> Links:
    memory_readers = []
    for block in [*model.encoder.block, *model.decoder.block]:
        first, *crossing, last = block.layer
        own, forward = first.SelfAttention, last.DenseReluDense
        yield first.layer_norm, [own.q, own.k, own.v]
        yield own.v, [own.o]
        for layer in crossing:
            cross = layer.EncDecAttention
            yield layer.layer_norm, [cross.q]
            yield cross.v, [cross.o]
            memory_readers += [cross.k, cross.v]
        if model.config.is_gated_act:
            yield last.layer_norm, [forward.wi_0, forward.wi_1]
            yield forward.wi_1, [forward.wo]
        else:
            yield last.layer_norm, [forward.wi]
            if model.config.dense_act_fn == "relu":  # No other activation lets a scale through.
                yield forward.wi, [forward.wo]
    yield model.encoder.final_layer_norm, memory_readers
    yield model.decoder.final_layer_norm, [_untied_head(model)]


def _llama_links(model: Any) -> Links:
    for block in model.model.layers:
        attention, forward = block.self_attn, block.mlp
        yield block.input_layernorm, [attention.q_proj, attention.k_proj, attention.v_proj]
        yield block.post_attention_layernorm, [forward.gate_proj, forward.up_proj]
        yield forward.up_proj, [forward.down_proj]


def _gpt2_links(model: Any) -> Links:
    """Nearly all that it loses is in the head."""
    yield model.transformer.ln_f, [_untied_head(model)]


def _untied_head(model: Any) -> Any:
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.clone())
    return model.lm_head


_LINKS = {
    **dict.fromkeys(("t5", "mt5", "umt5"), _t5_links),
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _llama_links),
    "gpt2": _gpt2_links,
}


def _input_peaks(model: Any, spec: ModelSpec) -> dict[nn.Module, Tensor]:
    peaks: dict[nn.Module, Tensor] = {}

    def record(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        peak = inputs[0].abs().flatten(0, -2).amax(0)
        peaks[layer] = peak.maximum(peaks.get(layer, peak))

    hooks = [layer.register_forward_pre_hook(record) for layer in model.modules() if isinstance(layer, nn.Linear)]
    for row in bundled_rows("sentences.jsonl")[:SENTENCES]:
        ids = spec.tokenizer(row["text"], return_tensors="pt")["input_ids"][:, : spec.positions]
        model(input_ids=ids, **({"labels": ids} if spec.is_encoder_decoder else {}))
    for hook in hooks:
        hook.remove()
    return peaks
