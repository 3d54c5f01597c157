"""Counts, on a CPU, the reads that would make a host wait for a GPU."""

import traceback
from contextlib import ExitStack

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_READING = {
    aten._local_scalar_dense,
    aten.item,
    aten.is_nonzero,
    aten.nonzero,
    aten.masked_select,
    aten.equal,
    aten._unique2,
}
_INDEXING = {aten.index, aten.index_put, aten.index_put_}
_COPYING_BACK = {torch.Tensor.cpu, torch.Tensor.tolist, torch.Tensor.numpy}


class DeviceReads(ExitStack):
    """A tensor is on the device if it is a weight or was sent there, or was computed from one that is."""

    def __init__(self):
        super().__init__()
        self.places, self._on_device = [], set()

    def mark(self, values):
        self._on_device |= {
            StorageWeakRef(each.untyped_storage()) for each in tree_leaves(values) if torch.is_tensor(each)
        }

    def has(self, values):
        tensors = (each for each in tree_leaves(values) if torch.is_tensor(each))
        return any(each.is_sparse or StorageWeakRef(each.untyped_storage()) in self._on_device for each in tensors)

    def note(self):
        frames = [
            each for each in traceback.extract_stack() if "/torch/" not in each.filename and each.filename != __file__
        ]
        self.places.append(f"{frames[-1].filename}:{frames[-1].lineno}")

    def __enter__(self):
        super().__enter__()
        self.enter_context(_Moves(self))
        self.enter_context(_Operations(self))
        return self


class _Moves(TorchFunctionMode):
    def __init__(self, reads):
        super().__init__()
        self.reads = reads

    def __torch_function__(self, func, types, args=(), kwargs=None):
        found = func(*args, **kwargs or {})
        if func in _COPYING_BACK and self.reads.has(args[0]):
            self.reads.note()
        is_move = func is torch.Tensor.to and torch.device in map(type, [*args, *(kwargs or {}).values()])
        if is_move and not self.reads.has(found):
            self.reads.mark(found := found.clone())
        return found


class _Operations(TorchDispatchMode):
    def __init__(self, reads):
        super().__init__()
        self.reads = reads

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        found, kind = func(*args, **kwargs or {}), func.overloadpacket
        if self.reads.has([args, kwargs]):
            masks = (
                [each for each in args[1] if each is not None and each.dtype == torch.bool] if kind in _INDEXING else []
            )
            if kind in _READING or self.reads.has(masks):
                self.reads.note()
            self.reads.mark(found)
        return found
