"""Matrix products on a CPU: through oneDNN, into buffers that are kept, and with a tied embedding's one gradient."""

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from hfrecipes.modeling.hardware import cpu_is_amd

# Below this many weights, calling oneDNN costs more than it saves.
_SMALLEST = 2**16
_FEW_TOKENS = 64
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


def linear(states: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
    """`functional.linear`, which may use `out`. The other route is no faster for a single row."""
    plain = states.is_cpu and states.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    large = weight.numel() >= _SMALLEST and states.numel() > states.shape[-1]
    if plain and large and _onednn_is_faster():
        return (_Linear.apply if torch.is_grad_enabled() else _product)(states, weight, bias)
    if out is not None:
        return torch.mm(states, weight.T, out=out) if bias is None else torch.addmm(bias, states, weight.T, out=out)
    return functional.linear(states, weight, bias)


class _Packed:
    """A layer that decoding calls on a few tokens at a time, where laying the weights out anew is much of the work."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = weight, bias

    @cached_property
    def _packed(self) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self._weight.detach().contiguous(), _FEW_TOKENS)

    def __call__(self, states: Tensor) -> Tensor:
        if _decoding.get() and states.dtype == torch.float32 and 1 < states.numel() // states.shape[-1] <= _FEW_TOKENS:
            return _product(states, self._packed, self._bias)
        return linear(states, self._weight, self._bias)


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
    layers: list[Any] = [module for module in model.modules() if type(module) in (nn.Linear, Conv1D)]
    has_room = not lean and 4 * sum(layer.weight.nbytes for layer in layers) < psutil.virtual_memory().available
    packs = has_room and _has_onednn() and bool(torch.cpu.get_capabilities().get("avx2"))
    for layer in layers:
        weight = layer.weight if type(layer) is nn.Linear else layer.weight.T
        if packs and weight.numel() >= _SMALLEST:
            vars(layer)["forward"] = _Packed(weight, layer.bias)
        elif _onednn_is_faster():
            vars(layer)["forward"] = partial(linear, weight=weight, bias=layer.bias)


class Tied:
    """For one pass. The head takes `weight`, and the lookups add their rows to its gradient in place."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self._rows: list[tuple[Tensor, Tensor]] = []
        self.weight = _Joining.apply(parameter, self._rows)

    def look_up(self, ids: Tensor, padding: int | None) -> Tensor:
        return _LookUp.apply(self.weight, ids, padding, self._rows)


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding: int | None, rows: list) -> Tensor:
        ctx.given = ids.flatten(), padding, rows
        return torch.embedding(weight, ids)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[None, ...]:
        ids, padding, rows = ctx.given
        kept = ids != (-1 if padding is None else padding)
        rows.append((ids[kept], grad_outputs[0].reshape(len(ids), -1)[kept]))
        return None, None, None, None


class _Joining(torch.autograd.Function):
    """Its backward pass comes after those of the head and of every lookup."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, rows: list) -> Tensor:
        ctx.rows = rows
        return parameter.view_as(parameter)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, None]:
        while ctx.rows:
            grad_outputs[0].index_add_(0, *ctx.rows.pop())
        return grad_outputs[0], None


class Buffer:
    """One block, which is lent out again once every tensor in it is gone. Until then, others get fresh memory."""

    def __init__(self) -> None:
        self._block = np.empty(0, np.float32)
        self._lent: weakref.ref[np.ndarray] | None = None

    def take(self, *shape: int, room: int = 0) -> Tensor:
        """fp32, and not filled in. A new block has `room` for at least so many elements."""
        if self._lent and self._lent() is not None:
            return torch.empty(shape, dtype=torch.float32)
        if len(self._block) < (size := math.prod(shape)):
            self._block = np.empty(max(size, room), np.float32)
        view = self._block[:size].reshape(shape)
        self._lent = weakref.ref(view)
        return torch.from_numpy(view)
