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


def _product(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(states, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    """The weight's gradient stays with MKL: oneDNN would first copy the output's gradient, to transpose it."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(states if ctx.needs_input_grad[1] else None, weight)
        return _product(states, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (states, weight), (wants_states, wants_weight, wants_bias) = ctx.saved_tensors, ctx.needs_input_grad
        grad, grad_weight = grad_outputs[0].reshape(-1, len(weight)), None
        if wants_weight:  # Laid out as the weight is, which for GPT-2 is transposed.
            states = states.reshape(len(grad), -1)
            grad_weight = grad.T @ states if weight.is_contiguous() else (states.T @ grad).T
        return (
            _product(grad_outputs[0], weight.T) if wants_states else None,
            grad_weight,
            grad.sum(0) if wants_bias else None,
        )


def linear(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`functional.linear`. The other route is no faster for a single row."""
    plain = states.is_cpu and states.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    large = weight.numel() >= _SMALLEST and states.numel() > states.shape[-1]
    if plain and large and _onednn_is_faster():
        return (_Linear.apply if torch.is_grad_enabled() else _product)(states, weight, bias)
    return functional.linear(states, weight, bias)


def speed_up_inference(model: nn.Module) -> None:
    """Route the linear layers of a model that will not be trained, moved or saved."""
    if not _onednn_is_faster() or not next(model.parameters()).is_cpu:
        return
    layers: list[Any] = [module for module in model.modules() if type(module) in (nn.Linear, Conv1D)]
    for layer in layers:
        weight = layer.weight if type(layer) is nn.Linear else layer.weight.T
        vars(layer)["forward"] = partial(linear, weight=weight, bias=layer.bias)
