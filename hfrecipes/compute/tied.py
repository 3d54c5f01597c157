"""An embedding matrix that is also the head. Autograd would copy the head's gradient to add each lookup's rows."""

from typing import Any

import torch
from torch import Tensor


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
