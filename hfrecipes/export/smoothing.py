"""Moves a model's largest activations into its weights, before both are rounded to int8.

That is SmoothQuant, by Xiao and others (2022). A token's channels share one int8 scale. A few of them can be a
thousand times the rest, which would round to 0.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.recipe.catalog import bundled_rows

SENTENCES = 32  # The large channels are much the same for any text.

Links = Iterator[tuple[nn.Module, list[nn.Linear]]]
"""Each layer that scales the input of others channel by channel, with those others."""


@torch.no_grad()
def smooth_weights(model: Any, spec: ModelSpec) -> None:
    """In place, by the layers before, if its family is known. The model keeps its structure and its outputs."""
    if not (links := _LINKS.get(model.config.model_type)):
        return
    peaks = _input_peaks(model, spec)
    for source, readers in links(model):
        scale = _scale_up(readers, peaks[readers[0]])
        for own in source.parameters():
            own.div_(scale if own.dim() == 1 else scale[:, None])


@torch.no_grad()
def smooth_inputs(model: Any, spec: ModelSpec) -> None:
    """In place, for any family, by one more product before each linear layer. The model keeps its outputs."""
    peaks, by_input = _input_peaks(model, spec), dict[bytes, list[nn.Linear]]()
    for layer, peak in peaks.items():
        by_input.setdefault(peak.numpy().tobytes(), []).append(layer)
    for readers in by_input.values():
        factor = 1 / _scale_up(readers, peaks[readers[0]])
        for reader in readers:
            reader.register_forward_pre_hook(lambda layer, inputs, factor=factor: inputs[0] * factor)


def _scale_up(readers: list[nn.Linear], peak: Tensor) -> Tensor:
    """Multiplies their weights for each channel, and returns what their input must now be divided by."""
    if not peak.any():
        return torch.ones_like(peak)
    rows = nn.functional.normalize(torch.cat([reader.weight for reader in readers]).abs(), torch.inf)
    scale = (peak.clamp(min=peak[peak > 0].median()) / rows.amax(0).clamp(min=1e-3)).sqrt()
    scale /= scale.median()
    for reader in readers:
        reader.weight = nn.Parameter(reader.weight * scale)  # A head is no longer tied to the embeddings.
    return scale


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
    yield model.decoder.final_layer_norm, [model.lm_head]


def _llama_links(model: Any) -> Links:
    for block in model.model.layers:
        attention, forward = block.self_attn, block.mlp
        yield block.input_layernorm, [attention.q_proj, attention.k_proj, attention.v_proj]
        yield block.post_attention_layernorm, [forward.gate_proj, forward.up_proj]
        yield forward.up_proj, [forward.down_proj]


def _gpt2_links(model: Any) -> Links:
    """Nearly all that it loses is in the head."""
    yield model.transformer.ln_f, [model.lm_head]


_LINKS = {
    **dict.fromkeys(("t5", "mt5", "umt5"), _t5_links),
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _llama_links),
    "gpt2": _gpt2_links,
}


def _input_peaks(model: Any, spec: ModelSpec) -> dict[nn.Linear, Tensor]:
    peaks: dict[nn.Linear, Tensor] = {}

    def record(layer: nn.Linear, inputs: tuple[Tensor, ...]) -> None:
        peak = inputs[0].abs().flatten(0, -2).amax(0)
        peaks[layer] = peak.maximum(peaks.get(layer, peak))

    hooks = [layer.register_forward_pre_hook(record) for layer in model.modules() if isinstance(layer, nn.Linear)]
    for row in bundled_rows("sentences.jsonl")[:SENTENCES]:
        ids = spec.tokenizer(row["text"], return_tensors="pt")["input_ids"][:, : spec.positions]
        model(input_ids=ids, **({"labels": ids} if spec.is_encoder_decoder and model.can_generate() else {}))
    for hook in hooks:
        hook.remove()
    return peaks
