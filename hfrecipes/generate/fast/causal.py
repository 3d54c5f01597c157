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
_PADDING = 1024
"""A step reads so many cached tokens in about the time that one more group takes."""


class CausalStepper:
    def __init__(self, model: PreTrainedModel, prompts: Sequence[list[int]]) -> None:
        self._model, self._caches, self._groups = model, [TreeCache()], torch.zeros(1, dtype=torch.long)
        last = min(map(len, prompts)) - 1 if prompts[1:] else 0
        shared = next((at for at in range(last) if any(each[at] != prompts[0][at] for each in prompts)), last)
        if shared:
            self._read([prompts[0][:shared]])
        self._groups = length_groups(list(map(len, prompts)))
        self._caches = [self._caches[0].fork(count) for count in self._groups.bincount().tolist()]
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
        before, self._groups = self._groups, self._groups[parents]
        passes, positions = [], torch.empty(len(tokens), dtype=torch.long)
        for group, cache in enumerate(self._caches):
            own = self._groups == group
            cache.select((before == group).cumsum(0)[parents[own]] - 1)
            if counts[own].any():
                grid, seen = cache.extend(counts[own])
                places = own.repeat_interleave(counts).nonzero()[:, 0]
                positions[places] = seen.sum(1) - 1
                passes.append(_Pass(cache, grid, seen, places))
        with compat.attending_by(self._model.config, _NAME):
            output = self._model(
                input_ids=tokens[None].to(self._model.device),
                position_ids=positions[None].to(self._model.device),
                use_cache=False,
                logits_to_keep=counts.cumsum(0)[counts > 0] - 1,
                tree_passes=passes,
            )
        return output.logits[0].float()


def length_groups(lengths: Sequence[int]) -> Tensor:
    """Each prompt's group. A cache is as wide as its longest prompt, and every step reads all of it."""
    groups, group, width = torch.zeros(len(lengths), dtype=torch.long), 0, max(lengths)
    for done, at in enumerate(sorted(range(len(lengths)), key=lambda at: -lengths[at])):
        if (width - lengths[at]) * (len(lengths) - done) > _PADDING:
            group, width = group + 1, lengths[at]
        groups[at] = group
    return groups


class _Pass:
    """The new tokens of one cache, which stand at `places` among all, and the columns that each of them sees."""

    def __init__(self, cache: TreeCache, grid: Grid, seen: Tensor, places: Tensor) -> None:
        self._cache, self._grid, self._seen, self.places = cache, grid, grid.spread(seen)[:, None], places
        self._layer, self._masks = 0, dict[int, Tensor]()

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float, cap: float | None) -> Tensor:
        keys, values = self._cache.store(self._layer, self._grid, keys, values)
        self._layer += 1
        if (heads := queries.shape[1] // keys.shape[1]) not in self._masks:
            self._masks[heads] = additive(self._seen.repeat(1, 1, heads, 1), queries.dtype).to(queries.device)
        return attend(self._grid, queries, keys, values, self._masks[heads], scale, cap)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    tree_passes: list[_Pass],
    **options: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None or options.get("s_aux") is not None:
        raise NotImplementedError  # On the few tokens of a probe, these may change too little to be noticed.
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    scale, cap = options.get("scaling") or query.shape[2] ** -0.5, options.get("softcap")
    if len(tree_passes) == 1:
        return tree_passes[0].attend(query, key, value, scale, cap)[None].contiguous(), None
    found = [each.attend(query[each.places], key[each.places], value[each.places], scale, cap) for each in tree_passes]
    return torch.cat(found)[None, torch.cat([each.places for each in tree_passes]).argsort()], None


AttentionInterface.register(_NAME, _attention)
