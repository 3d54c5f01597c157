"""Keeps the head's large CPU buffers between steps. Fresh pages cost as much as the product that fills them."""

import math
import weakref

import numpy as np
import torch
from torch import Tensor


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
