"""Readies a T5 for int8 by moving its largest activations into its weights: SmoothQuant, by Xiao and others (2022).

A token's channels share one int8 scale. A few of T5's are a thousand times the rest, which would round to 0.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from hfrecipes.recipe.catalog import bundled_rows

SENTENCES = 32  # The large channels are much the same for any text.


@torch.no_grad()
def smooth_t5(model: Any, tokenizer: PreTrainedTokenizerBase) -> None:
    """In place. In floating point, the model computes what it did before."""
    peaks = _input_peaks(model, tokenizer)
    for source, readers in _links(model):
        peak = peaks[readers[0]]
        if not peak.any():
            continue
        rows = nn.functional.normalize(torch.cat([reader.weight for reader in readers]).abs(), torch.inf)
        scale = (peak.clamp(min=peak[peak > 0].median()) / rows.amax(0).clamp(min=1e-3)).sqrt()
        scale /= scale.median()
        source.div_(scale if source.dim() == 1 else scale[:, None])
        for reader in readers:
            reader.weight.mul_(scale)


def _links(model: Any) -> Iterator[tuple[Tensor, list[nn.Linear]]]:
    """Each weight that scales a layer's input channel by channel, with the layers that read that input."""
    memory_readers = []
    for block in [*model.encoder.block, *model.decoder.block]:
        first, *crossing, last = block.layer
        own, forward = first.SelfAttention, last.DenseReluDense
        yield first.layer_norm.weight, [own.q, own.k, own.v]
        yield own.v.weight, [own.o]
        for layer in crossing:
            cross = layer.EncDecAttention
            yield layer.layer_norm.weight, [cross.q]
            yield cross.v.weight, [cross.o]
            memory_readers += [cross.k, cross.v]
        if model.config.is_gated_act:
            yield last.layer_norm.weight, [forward.wi_0, forward.wi_1]
            yield forward.wi_1.weight, [forward.wo]
        else:
            yield last.layer_norm.weight, [forward.wi]
            if model.config.dense_act_fn == "relu":  # No other activation lets a scale through.
                yield forward.wi.weight, [forward.wo]
    yield model.encoder.final_layer_norm.weight, memory_readers
    if model.lm_head.weight is not model.shared.weight:
        yield model.decoder.final_layer_norm.weight, [model.lm_head]


def _input_peaks(model: Any, tokenizer: PreTrainedTokenizerBase) -> dict[nn.Module, Tensor]:
    peaks = {}

    def record(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        peaks[layer] = inputs[0].abs().flatten(0, -2).amax(0)

    texts = [row["text"] for row in bundled_rows("sentences.jsonl")[:SENTENCES]]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    hooks = [layer.register_forward_pre_hook(record) for layer in model.modules() if isinstance(layer, nn.Linear)]
    model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], labels=batch["input_ids"])
    for hook in hooks:
        hook.remove()
    return peaks
