"""fp32 matrix products through oneDNN on AMD processors with AVX-512, which torch's default, MKL, leaves unused."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

# Below this many weights, calling oneDNN costs more than it saves.
_SMALLEST = 2**16


@cache
def _onednn_is_faster() -> bool:
    """Up to three times faster there. With AVX2 alone, MKL is the faster by a tenth or more."""
    capabilities = torch.cpu.get_capabilities()
    suits = "AMD" in str(capabilities.get("cpu_name", "")) and bool(capabilities.get("avx512_f"))
    return suits and torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def linear(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`functional.linear`. The faster route has no gradient, and is no faster for a single row."""
    plain = states.is_cpu and states.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    large = weight.numel() >= _SMALLEST and states.numel() > states.shape[-1]
    if plain and large and not torch.is_grad_enabled() and _onednn_is_faster():
        return torch.ops.mkldnn._linear_pointwise(states, weight, bias, "none", [], "")
    return functional.linear(states, weight, bias)


def speed_up_inference(model: nn.Module) -> None:
    """Route the linear layers of a model that will not be trained, moved or saved."""
    if not _onednn_is_faster() or not next(model.parameters()).is_cpu:
        return
    layers: list[Any] = [module for module in model.modules() if type(module) in (nn.Linear, Conv1D)]
    for layer in layers:
        weight = layer.weight if type(layer) is nn.Linear else layer.weight.T
        vars(layer)["forward"] = partial(linear, weight=weight, bias=layer.bias)
