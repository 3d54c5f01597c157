"""Steps any causal model whose attention can be replaced: its own `forward` runs on a flat list of new tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel

from hfrecipes.compute.linear import decoding
from hfrecipes.generate.fast.cache import Grid, TreeCache, additive, attend
from hfrecipes.modeling import compat

WAIT = -1
"""In place of a token: the sequence is kept as it is, and gets no logits."""
_NAME = "hfrecipes_tree"
_CHUNK = 128
"""Tokens of each prompt in one pass, which bounds the memory that a long one takes."""


class CausalStepper:
    def __init__(self, model: PreTrainedModel, prompts: Sequence[list[int]]) -> None:
        self._model, self._cache = model, TreeCache()
        last = min(map(len, prompts)) - 1 if prompts[1:] else 0
        shared = next((at for at in range(last) if any(each[at] != prompts[0][at] for each in prompts)), last)
        if shared:
            self._read([prompts[0][:shared]])
        self._cache.fork(len(prompts))
        self.logits = self._read([prompt[shared:] for prompt in prompts])

    @decoding()
    def step(self, parents: Tensor, tokens: Tensor) -> Tensor:
        grows = tokens != WAIT
        return self._forward(parents, grows.long(), tokens[grows])

    def _read(self, prompts: Sequence[list[int]]) -> Tensor:
        """Chunks are counted from the end, so that the last pass has every prompt's last token."""
        for after in reversed(range(0, max(map(len, prompts)), _CHUNK)):
            chunks = [prompt[: max(0, len(prompt) - after)][-_CHUNK:] for prompt in prompts]
            counts, tokens = torch.tensor(list(map(len, chunks))), torch.tensor([at for own in chunks for at in own])
            logits = self._forward(torch.arange(len(prompts)), counts, tokens)
        return logits

    def _forward(self, parents: Tensor, counts: Tensor, tokens: Tensor) -> Tensor:
        device, (grid, seen) = self._model.device, self._cache.extend(parents, counts)
        with compat.attending_by(self._model.config, _NAME):
            output = self._model(
                input_ids=tokens[None].to(device),
                position_ids=seen.sum(1)[None].to(device) - 1,
                use_cache=False,
                logits_to_keep=counts.cumsum(0)[counts > 0] - 1,
                tree_pass=_Pass(self._cache, grid, seen),
            )
        return output.logits[0].float()


class _Block:
    """Queries on a grid, and the columns that each of them sees."""

    def __init__(self, grid: Grid, seen: Tensor) -> None:
        self._grid, self._seen = grid, grid.spread(seen)[:, None]
        self._masks: dict[int, Tensor] = {}

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float, cap: float | None) -> Tensor:
        if (group := queries.shape[1] // keys.shape[1]) not in self._masks:
            self._masks[group] = additive(self._seen.repeat(1, 1, group, 1), queries.dtype).to(queries.device)
        return attend(self._grid, queries, keys, values, self._masks[group], scale, cap)


class _Pass:
    """Where prompts differ much in length, the grid is mostly padding, and each row attends by itself."""

    def __init__(self, cache: TreeCache, grid: Grid, seen: Tensor) -> None:
        self._cache, self._grid, self._layer = cache, grid, 0
        is_sparse = grid.width == _CHUNK and 4 * seen.sum() < grid.height * grid.width * seen.shape[1]
        self._whole = None if is_sparse else _Block(grid, seen)
        self._rows: list[tuple[int, Tensor, Tensor, _Block]] = []
        for row in grid.rows.unique().tolist() if is_sparse else ():
            tokens = (grid.rows == row).nonzero()[:, 0]
            columns = seen[tokens].any(0).nonzero()[:, 0]
            block = _Block(Grid.of(torch.zeros_like(tokens), 1), seen[tokens][:, columns])
            self._rows.append((row, tokens, columns, block))

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float, cap: float | None) -> Tensor:
        keys, values = self._cache.store(self._layer, self._grid, keys, values)
        self._layer += 1
        if self._whole:
            return self._whole.attend(queries, keys, values, scale, cap)
        found = [
            block.attend(queries[tokens], keys[row][None, :, columns], values[row][None, :, columns], scale, cap)
            for row, tokens, columns, block in self._rows
        ]
        return torch.cat(found)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *, tree_pass: _Pass, **options: Any
) -> tuple[Tensor, None]:
    if attention_mask is not None or options.get("s_aux") is not None:
        raise NotImplementedError  # On the few tokens of a probe, these may change too little to be noticed.
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    scale = options.get("scaling") or query.shape[2] ** -0.5
    return tree_pass.attend(query, key, value, scale, options.get("softcap"))[None].contiguous(), None


AttentionInterface.register(_NAME, _attention)
