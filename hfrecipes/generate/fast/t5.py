"""Steps a T5. Its encoder runs with no padding, and the beams of a row share the encoder's keys and values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from hfrecipes.compute.linear import decoding
from hfrecipes.generate.fast.cache import Grid, TreeCache, additive, attend

FAMILIES = ("t5", "mt5")


class T5Stepper:
    def __init__(self, model: PreTrainedModel, prompts: Sequence[list[int]], start: int) -> None:
        self._model, self._cache, self._size = model, TreeCache().fork(len(prompts)), model.config.d_kv
        counts = torch.tensor(list(map(len, prompts)))
        grid = Grid.of(torch.repeat_interleave(counts), len(prompts))
        self._source_mask = additive(torch.arange(grid.width) < counts[:, None, None, None], model.dtype)
        encoded = self._encode(torch.tensor([token for prompt in prompts for token in prompt]), grid)
        self._sources = [self._keys(block.layer[1].EncDecAttention, encoded, grid) for block in model.decoder.block]
        self._origins = self._cache.origins
        self.logits = self.step(torch.arange(len(prompts)), torch.full((len(prompts),), start))

    @decoding()
    def step(self, parents: Tensor, tokens: Tensor) -> Tensor:
        self._cache.select(parents)
        decoder, (grid, seen) = self._model.decoder, self._cache.extend(torch.ones_like(parents))
        if len(self._origins) > grid.height:
            kept, self._origins = torch.searchsorted(self._origins, self._cache.origins), self._cache.origins
            self._sources = [[each[kept] for each in layer] for layer in self._sources]
            self._source_mask = self._source_mask[kept]
        states, bias = decoder.embed_tokens(tokens), self._bias(grid, seen)
        for number, (block, (source_keys, source_values)) in enumerate(zip(decoder.block, self._sources, strict=True)):
            own, cross, feed = block.layer
            attention, normed = own.SelfAttention, own.layer_norm(states)
            new = (self._heads(each(normed)) for each in (attention.k, attention.v))
            keys, values = self._cache.store(number, grid, *new)
            states = states + self._look(attention, normed, grid, keys, values, bias)
            normed = cross.layer_norm(states)
            states += self._look(cross.EncDecAttention, normed, grid, source_keys, source_values, self._source_mask)
            states = feed(states)
        states, config = decoder.final_layer_norm(states), self._model.config
        scale = config.d_model**-0.5 if getattr(config, "scale_decoder_outputs", False) else 1.0
        return self._model.lm_head(states * scale).float()

    def _encode(self, tokens: Tensor, grid: Grid) -> Tensor:
        encoder = self._model.encoder
        states = encoder.embed_tokens(tokens)
        bias = encoder.block[0].layer[0].SelfAttention.compute_bias(grid.width, grid.width).contiguous()
        bias = bias + self._source_mask
        for own, feed in (block.layer for block in encoder.block):
            normed = own.layer_norm(states)
            keys, values = self._keys(own.SelfAttention, normed, grid)
            states = states + self._look(own.SelfAttention, normed, grid, keys, values, bias)
            states = feed(states)
        return encoder.final_layer_norm(states)

    def _bias(self, grid: Grid, seen: Tensor) -> Tensor:
        """All sequences are equally long, and a column's position in one is the count of those that it sees before."""
        length, attention = int(seen[0].sum()), self._model.decoder.block[0].layer[0].SelfAttention
        by_position = attention.compute_bias(1, length, past_seen_tokens=length - 1)[0, :, 0]
        by_position = functional.pad(by_position, (1, 0), value=torch.finfo(by_position.dtype).min)
        return by_position[:, grid.spread(seen.cumsum(1) * seen)].transpose(0, 1)

    def _heads(self, states: Tensor) -> Tensor:
        return states.unflatten(1, (-1, self._size))

    def _keys(self, attention: Any, states: Tensor, grid: Grid) -> list[Tensor]:
        return [grid.spread(self._heads(each(states))).transpose(1, 2) for each in (attention.k, attention.v)]

    def _look(self, attention: Any, states: Tensor, grid: Grid, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
        return attention.o(attend(grid, self._heads(attention.q(states)), keys, values, bias, 1.0).flatten(1))
