"""Runs a causal model on many drafts of each poem's current line, in one batch row a poem.

The drafts of a line form a tree, and the attention mask shows each token only its own ancestors. So they share one copy
of the poem's keys and values, and the cache is never reordered as it is for beams.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from hfrecipes.modeling import compat

# A token is known by the order in which it was fed. A path is the tokens from the start of the line to one of them.
Branch = tuple[int, ...]
_ATTENTION_LAYERS = {DynamicLayer, DynamicSlidingWindowLayer}
_SLACK = 1.5  # dead columns are dropped once the cache is this many times as long as it has to be


def can_branch(model: PreTrainedModel, length: int) -> bool:
    """Whether the model takes any attention mask, and attends to all of `length` tokens in every layer."""
    config = model.config.get_text_config(decoder=True)
    return (
        not model.config.is_encoder_decoder
        and compat.takes_custom_masks(model)
        and compat.takes_dynamic_cache(model)
        and compat.attention_implementation(config) in ("sdpa", "eager")
        and {type(layer) for layer in DynamicCache(config=model.config).layers} <= _ATTENTION_LAYERS
        and length <= (getattr(config, "sliding_window", None) or length)
    )


class DraftTree:
    """The cache of a batch of poems. `logits` follow the prompts, with shape [rows, vocabulary]."""

    def __init__(self, model: PreTrainedModel, inputs: Mapping[str, torch.Tensor]) -> None:
        self._model, self._cache = model, DynamicCache()
        ids = inputs["input_ids"].to(model.device)
        mask = inputs.get("attention_mask", torch.ones_like(ids)).to(model.device)
        self._accepted = mask.bool().cpu().numpy()  # [rows, columns]: the prompt and the finished lines
        self._fed = 0
        self._line_starts = np.zeros(len(ids), dtype=int)
        self.logits = self._forward(ids, mask, (mask.cumsum(dim=1) - 1).clamp(min=0), keep=1)[:, 0]

    def feed(self, branches: Sequence[Sequence[tuple[Branch, int]]]) -> tuple[list[Branch], torch.Tensor]:
        """Add each row's (path, token) pairs. Returns their new paths and the logits after them, row after row."""
        self._compact()
        rows, width = len(branches), max(map(len, branches))
        self._accepted = np.pad(self._accepted, ((0, 0), (0, width)))
        visible = np.repeat(self._accepted[:, None], width, axis=1)
        ids = np.zeros((rows, width), dtype=np.int64)
        first, self._fed = self._fed, self._fed + width
        paths, places = [], []
        for row, pairs in enumerate(branches):
            for place, (path, token) in enumerate(pairs):
                paths.append((*path, first + place))
                places.append(row * width + place)
                ids[row, place] = token
                visible[row, place, self._columns(paths[-1])] = True
        device, dtype = self._model.device, self._model.dtype
        seen = torch.from_numpy(visible).to(device)
        mask = torch.zeros(seen.shape, dtype=dtype, device=device).masked_fill(~seen, torch.finfo(dtype).min)
        logits = self._forward(torch.from_numpy(ids).to(device), mask[:, None], seen.sum(dim=2) - 1, keep=width)
        logits = logits.flatten(0, 1)
        return paths, logits if len(places) == len(logits) else logits[places]

    def accept(self, row: int, path: Branch) -> None:
        """Make a draft part of its poem. The row's other drafts are given up, and its paths start afresh."""
        self._accepted[row, self._columns(path)] = True
        self._line_starts[row] = self._fed

    def select(self, rows: Sequence[int]) -> None:
        """Go on with these rows, which may repeat."""
        if list(rows) != list(range(len(self._accepted))):
            self._cache.reorder_cache(torch.tensor(rows, device=self._model.device))
            self._accepted, self._line_starts = self._accepted[rows], self._line_starts[rows]

    def _columns(self, path: Branch) -> np.ndarray:
        """Counted from the end, where the current lines' tokens stay when the cache is compacted."""
        return np.array(path, dtype=int) - self._fed

    def _compact(self) -> None:
        columns = self._accepted.shape[1]
        live = self._accepted | (np.arange(-columns, 0) + self._fed >= self._line_starts[:, None])
        needed = int(live.sum(axis=1).max())
        if columns < _SLACK * needed:
            return
        order = np.argsort(live, axis=1, kind="stable")[:, -needed:]
        self._accepted = np.take_along_axis(self._accepted, order, axis=1)
        for layer in self._cache.layers:
            index = torch.from_numpy(order).to(layer.keys.device)[:, None, :, None]
            layer.keys, layer.values = layer.keys.take_along_dim(index, 2), layer.values.take_along_dim(index, 2)

    def _forward(self, ids: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, keep: int) -> torch.Tensor:
        return self._model(
            input_ids=ids,
            attention_mask=mask,
            position_ids=positions,
            **{compat.CACHE: self._cache},
            use_cache=True,
            logits_to_keep=keep,
        ).logits[:, -keep:]
