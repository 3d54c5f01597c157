"""Dropout for a CPU, where torch draws each element's mask from a slow generator, one at a time."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_LEVELS = 2**16


class Masks:
    """Four elements from each 64 random bits, seeded from torch's generator. A rate is rounded to 1 in 65,536."""

    def __init__(self, rate: float) -> None:
        self._threshold = min(round(rate * _LEVELS), _LEVELS - 1)
        self.scale = _LEVELS / (_LEVELS - self._threshold)
        self._bits = np.random.SFC64(int(torch.randint(2**62, ())))

    def draw(self, shape: Sequence[int]) -> Tensor:
        """1 where an element is kept, in a byte each."""
        size = math.prod(shape)
        kept = self._bits.random_raw(-(-size // 4)).view(np.uint16)[:size] >= self._threshold
        return torch.from_numpy(kept.view(np.int8)).view(*shape)


def dropout(values: Tensor, rate: float) -> Tensor:
    masks = Masks(rate)
    return _Masked.apply(values, masks.draw(values.shape), masks.scale)


class _Masked(torch.autograd.Function):
    """One pass each way."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, mask: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(mask)
        ctx.scale = scale
        return _masked(values, mask, scale)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, None, None]:
        return _masked(grad_outputs[0], ctx.saved_tensors[0], ctx.scale), None, None


def _masked(values: Tensor, mask: Tensor, scale: float) -> Tensor:
    kept = mask.to(values.dtype)
    return torch.addcmul(values.new_zeros(()), values, kept, value=scale, out=kept)
