"""Matrix products on a CPU: through oneDNN, where that is faster than torch's own choice."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, cached_property
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from hfrecipes.modeling.hardware import cpu_is_amd

# Below this many weights, calling oneDNN costs more than it saves.
_SMALLEST = 2**16
_FEW_TOKENS = 512
_USUAL_TOKENS = 64
"""Packed weights are laid out for the usual count. With AVX2, they are still a third faster at twice as many."""
_decoding = ContextVar("decoding", default=False)


@cache
def _onednn_is_faster() -> bool:
    """Up to three times faster there. With AVX2 alone, MKL is the faster by a tenth or more."""
    return cpu_is_amd() and bool(torch.cpu.get_capabilities().get("avx512_f")) and _has_onednn()


def _has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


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
    """`functional.linear`. oneDNN is no faster for a single row."""
    plain = states.is_cpu and states.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    large = weight.numel() >= _SMALLEST and states.numel() > states.shape[-1]
    if plain and large and _onednn_is_faster():
        return (_Linear.apply if torch.is_grad_enabled() else _product)(states, weight, bias)
    return functional.linear(states, weight, bias)


class _ForInference(nn.Module):
    """Decoding calls a layer on a few tokens at a time, where laying the weights out anew is much of the work."""

    weight: Any
    bias: Any
    may_pack: bool

    @property
    def _matrix(self) -> Tensor:
        return self.weight.T if isinstance(self, Conv1D) else self.weight

    @cached_property
    def _packed(self) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self._matrix.detach().contiguous(), _USUAL_TOKENS)

    def forward(self, states: Tensor) -> Tensor:
        has_few_tokens = 1 < states.numel() // states.shape[-1] <= _FEW_TOKENS
        if self.may_pack and _decoding.get() and states.dtype == torch.float32 and has_few_tokens:
            return _product(states, self._packed, self.bias)
        return linear(states, self._matrix, self.bias)


class InferenceLinear(_ForInference, nn.Linear):
    pass


class _InferenceConv1D(_ForInference, Conv1D):
    pass


@contextmanager
def decoding() -> Iterator[None]:
    """Layers keep a packed copy of their weights only where many small steps will pay for it."""
    token = _decoding.set(True)
    try:
        yield
    finally:
        _decoding.reset(token)


def speed_up_inference(model: nn.Module, *, lean: bool = False) -> None:
    """Route the linear layers of a model that will not be trained, moved or saved. `lean` makes no packed copy."""
    first = next(model.parameters())
    if not (first.is_cpu and first.dtype == torch.float32):
        return
    subclasses = {nn.Linear: InferenceLinear, Conv1D: _InferenceConv1D}
    layers: list[Any] = [module for module in model.modules() if type(module) in subclasses]
    has_room = not lean and 4 * sum(layer.weight.nbytes for layer in layers) < psutil.virtual_memory().available
    may_pack = has_room and _has_onednn() and bool(torch.cpu.get_capabilities().get("avx2"))
    for layer in layers:
        if layer.weight.numel() >= _SMALLEST:
            layer.__class__ = subclasses[type(layer)]
            layer.may_pack = may_pack
