"""Swaps a few of torch's functions for faster ones during one forward pass. The model stays as it is."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from hfrecipes.compute.attention import Tile, TiledAttention, dropout, plan_tiles
from hfrecipes.compute.linear import linear
from hfrecipes.modeling import compat
from hfrecipes.modeling.hardware import takes_gpu_path

_TILED_DTYPES = (torch.float32, torch.bfloat16)
_MOST_NEEDED = 0.8
"""Above this share of the positions, picking them out costs more than it saves."""


def applies(model: PreTrainedModel) -> bool:
    """A layer that the backward pass recomputes would run without the swaps, and draw other masks."""
    if model.device.type != "cpu" or takes_gpu_path(model.device):
        return False
    return not (model.training and (compat.recomputes_activations(model) or model.config.model_type == "reformer"))


def tiles_attention(model: PreTrainedModel) -> bool:
    """Whether attention will cost no more for examples that share one long row, which then needs no padding."""
    return applies(model) and model.dtype in _TILED_DTYPES and compat.attention_implementation(model.config) == "sdpa"


class Tied:
    """A tied embedding, for one pass. Its lookups add their rows to the head's gradient, and need no whole one."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self.for_head, self.for_lookups = _TwoUses.apply(parameter)


class _TwoUses(torch.autograd.Function):
    """torch itself would make a new matrix to add a sparse gradient to a dense one."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor) -> tuple[Tensor, Tensor]:
        return parameter.view_as(parameter), parameter.view_as(parameter)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Tensor:
        of_head, of_lookups = grad_outputs
        return of_head.add_(of_lookups)


class Kernels(TorchFunctionMode):
    """With `needed`, a (rows, length) mask, linear layers past the last attention give `filler` at other positions."""

    def __init__(
        self, model: PreTrainedModel, needed: Tensor | None = None, tied: Tied | None = None, filler: float = 0.0
    ) -> None:
        super().__init__()
        self._needed, self.attentions_left = None, 0
        if needed is not None and needed.float().mean() <= _MOST_NEEDED:
            self._needed = needed.flatten().nonzero()[:, 0]
            self.attentions_left = model.config.get_text_config().num_hidden_layers
        self._positions, self._tied, self._filler = 0, tied, filler
        self._planned: dict[int, tuple[Tensor, Tensor, list[Tile]]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """A swap returns None to leave a case to torch."""
        swap, kwargs = _SWAPS.get(func), kwargs or {}
        found = swap(self, *args, **kwargs) if swap and not set(types) - {Tensor} else None
        return func(*args, **kwargs) if found is None else found

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        """Past the last attention, only at the positions that are needed."""
        if self._needed is None or self.attentions_left or input.shape[:-1].numel() != self._positions:
            return linear(input, weight, bias)
        found = linear(input.reshape(self._positions, -1).index_select(0, self._needed), weight, bias)
        whole = found.new_full((self._positions, found.shape[1]), self._filler).index_copy_(0, self._needed, found)
        return whole.unflatten(0, input.shape[:-1])

    def _addmm(self, bias: Tensor, states: Tensor, weight: Tensor, **options: Any) -> Tensor | None:
        """GPT-2's spelling of a linear layer."""
        return None if options or bias.ndim != 1 else self._linear(states, weight.T, bias)

    def _embedding(self, input: Tensor, weight: Tensor, **options: Any) -> Tensor | None:
        if not self._tied or weight is not self._tied.parameter:
            return None
        if options.get("scale_grad_by_freq") or options.get("max_norm"):
            return None
        return functional.embedding(input, self._tied.for_lookups, options.get("padding_idx"), sparse=True)

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor | None:
        self.attentions_left, self._positions = self.attentions_left - 1, len(query) * query.shape[-2]
        if query.dtype not in _TILED_DTYPES or query.ndim != 4:
            return None
        lengths = query.shape[2], key.shape[2]
        if attn_mask is None:
            if not dropout_p:  # torch's fused kernel is the faster, but it has no dropout.
                return None
            attn_mask = torch.ones(1, 1, *lengths, dtype=torch.bool)
            attn_mask = attn_mask.tril() if is_causal else attn_mask
        elif attn_mask.ndim != 4 or is_causal:
            return None
        if key.shape[1] != query.shape[1]:  # In groups, or one head that torch would broadcast, as Falcon's.
            key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
        bias, tiles = self._plan(attn_mask, lengths)
        if not tiles:
            return None
        # In fp32 also under autocast, as torch's own attention is when it has dropout.
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
        with torch.autocast("cpu", enabled=False):
            exact = query.float(), key.float(), value.float()
            return TiledAttention.apply(*exact, bias, tiles, scale or query.shape[3] ** -0.5, dropout_p).to(dtype)

    def _plan(self, mask: Tensor, lengths: tuple[int, int]) -> tuple[Tensor, list[Tile]]:
        """The additive mask and its tiles. Layers are usually handed the same mask, which is then planned once."""
        if id(mask) not in self._planned:
            lowest, whole = torch.finfo(torch.float32).min, mask.expand(-1, -1, *lengths)
            bias = torch.where(whole, 0.0, lowest) if mask.dtype == torch.bool else whole.float()
            tiles = []  # For a query that sees nothing, as left padding does, torch has a rule of its own.
            if (bias.detach().amax(3) > lowest / 2).all():
                tiles = plan_tiles(bias.detach().amax((0, 1)) > lowest / 2)
            self._planned[id(mask)] = mask, bias, tiles  # Holding the mask keeps its id from being used again.
        return self._planned[id(mask)][1:]

    def _dropout(self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor | None:
        return dropout(input, p) if training and 0 < p < 1 and not inplace and input.ndim else None


# Not bound methods, whose cycle would keep each pass's masks until the garbage collector came by.
_SWAPS: dict[Any, Callable[..., Tensor | None]] = {
    functional.linear: Kernels._linear,
    torch.addmm: Kernels._addmm,
    functional.embedding: Kernels._embedding,
    functional.dropout: Kernels._dropout,
    functional.scaled_dot_product_attention: Kernels._attention,
}
