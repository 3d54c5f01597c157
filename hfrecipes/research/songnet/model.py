"""SongNet: a causal Transformer that also reads the form it is filling (Li, Zhang, Liu and Shi, ACL 2020)."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    initialization,
)
from transformers.cache_utils import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from hfrecipes.compute.shapes import CAUSAL_SHAPES, CausalShape
from hfrecipes.modeling import compat
from hfrecipes.modeling.architectures import common_config
from hfrecipes.recipe.spec import Scratch
from hfrecipes.research.songnet.patterns import BLANK, RHYME, RHYME_CLASSES, Pattern, rhyme_class

STREAM_SYMBOLS = 128
"""Segment and countdown symbols. Later lines, and the starts of longer ones, share the last."""

_SPREAD = 0.04

LINE_END, ANY_CHARACTER, RHYME_SLOT = "</s>", "<c1>", "<c2>"
SYMBOLS = (LINE_END, ANY_CHARACTER, RHYME_SLOT)

# In the segment and countdown streams, 0 is padding and the numbers start after these two.
_AT_LINE_END, _AT_END, _FIRST_NUMBER = 1, 2, 3


class SongNetConfig(PreTrainedConfig):
    model_type = "songnet"
    keys_to_ignore_at_inference: ClassVar[list[str]] = [compat.CACHE]

    vocab_size: int = 8000
    hidden_size: int = 256
    num_hidden_layers: int = 3
    num_attention_heads: int = 4
    max_position_embeddings: int = 512
    dropout: float = 0.1
    initializer_range: float = 0.02
    tie_word_embeddings: bool = True
    use_cache: bool = True
    pad_token_id: int = 0
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    tunes: dict[str, str] | None = None
    """The usual pattern of each tune seen in training."""


class Attention(nn.Module):
    def __init__(self, config: SongNetConfig) -> None:
        super().__init__()
        self.heads = config.num_attention_heads
        self.query = nn.Linear(config.hidden_size, config.hidden_size)
        self.key_value = nn.Linear(config.hidden_size, 2 * config.hidden_size)
        self.out = nn.Linear(config.hidden_size, config.hidden_size)

    def _by_head(self, states: Tensor) -> Tensor:
        return states.unflatten(-1, (self.heads, -1)).transpose(1, 2)  # (batch, heads, length, width / heads)

    def keys_and_values(self, states: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.key_value(states).chunk(2, dim=-1)
        return self._by_head(keys), self._by_head(values)

    def forward(self, states: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        """Causal, unless a mask is given."""
        queries = self._by_head(self.query(states))
        mixed = functional.scaled_dot_product_attention(queries, keys, values, attn_mask=mask, is_causal=mask is None)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    """Attends to the poem so far, then to the whole template."""

    def __init__(self, config: SongNetConfig, index: int) -> None:
        super().__init__()
        width = config.hidden_size
        self.index = index
        self.poem, self.template = Attention(config), Attention(config)
        self.feed_forward = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self, states: Tensor, mask: Tensor | None, template: Tensor | None, template_mask: Tensor, cache: Any
    ) -> Tensor:
        """`template` is None once the cache has its keys and values."""
        normed = self.norms[0](states)
        seen = self.poem.keys_and_values(normed)
        if cache is not None:
            seen = cache.self_attention_cache.update(*seen, self.index)
        states = states + self.dropout(self.poem(normed, *seen, mask))
        if template is None:
            kept = cache.cross_attention_cache.layers[self.index]
            ahead = kept.keys, kept.values
        else:
            ahead = self.template.keys_and_values(template)
            if cache is not None:
                cache.cross_attention_cache.update(*ahead, self.index)
        states = states + self.dropout(self.template(self.norms[1](states), *ahead, template_mask))
        return states + self.dropout(self.feed_forward(self.norms[2](states)))


class SongNetForCausalLM(PreTrainedModel, GenerationMixin):
    """Each stream's entry t describes the token that position t predicts. The streams are padded with 0 on the right.

    They always cover the whole poem, also when `input_ids` is only its start or, with a cache, its latest token.
    """

    config_class = SongNetConfig
    _tied_weights_keys: ClassVar[dict[str, str]] = {"lm_head.weight": "tokens.weight"}

    def __init__(self, config: SongNetConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.tokens = nn.Embedding(config.vocab_size, width)
        self.positions = nn.Embedding(config.max_position_embeddings, width)
        self.segments = nn.Embedding(STREAM_SYMBOLS, width)
        self.countdowns = nn.Embedding(STREAM_SYMBOLS, width)
        # With the input's table, a revealed character could not be told from the one just written.
        self.formats = nn.Linear(width, width, bias=False)
        self.layers = nn.ModuleList(Layer(config, index) for index in range(config.num_hidden_layers))
        self.template_norm, self.norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.dropout = nn.Dropout(config.dropout)
        self.lm_head = nn.Linear(width, config.vocab_size, bias=False)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if module is self.formats:
            initialization.orthogonal_(module.weight)

    def get_input_embeddings(self) -> nn.Module:
        return self.tokens

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.tokens = value

    def forward(
        self,
        input_ids: Tensor,
        format_ids: Tensor | None = None,
        segment_ids: Tensor | None = None,
        countdown_ids: Tensor | None = None,
        tune_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,  # Padding is on the right, where no real token attends to it.
        labels: Tensor | None = None,
        cache: Any = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        cache, blank = kwargs.get(compat.CACHE, cache), torch.ones_like(input_ids[:, :1])
        format_ids, segment_ids, countdown_ids, tune_ids = (
            blank if ids is None else ids for ids in (format_ids, segment_ids, countdown_ids, tune_ids)
        )
        if use_cache and not isinstance(cache, EncoderDecoderCache):
            cache = EncoderDecoderCache(DynamicCache() if cache is None else cache, DynamicCache())
        past = 0 if cache is None else cache.get_seq_length()
        steps = torch.arange(past, past + input_ids.shape[1], device=input_ids.device)
        template_mask = torch.cat([tune_ids, format_ids], dim=1)[:, None, None, :] != 0

        # A poem that runs on past its form keeps being told to end.
        place = torch.minimum(steps[None], (format_ids != 0).sum(1, keepdim=True) - 1)
        template = None
        if past:
            described = self._streams(*(ids.gather(1, place) for ids in (format_ids, segment_ids, countdown_ids)))
        else:
            streams = self._streams(format_ids, segment_ids, countdown_ids)
            described = streams.gather(1, place[:, :, None].expand(-1, -1, streams.shape[-1]))
            template = self.template_norm(torch.cat([self.tokens(tune_ids), streams], dim=1))

        states = self.dropout(self.tokens(input_ids) + self.positions(steps) + described)
        mask = torch.arange(past + len(steps), device=steps.device) <= steps[:, None] if past else None
        for layer in self.layers:
            states = layer(states, mask, template, template_mask, cache)
        logits = self.lm_head(self.norm(states))
        loss = None if labels is None else functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])
        return CausalLMOutputWithPast(loss=loss, logits=logits, **{compat.CACHE: cache})

    def _streams(self, format_ids: Tensor, segment_ids: Tensor, countdown_ids: Tensor) -> Tensor:
        last = STREAM_SYMBOLS - 1
        numbered = self.segments(segment_ids.clamp(max=last)) + self.countdowns(countdown_ids.clamp(max=last))
        return self.formats(self.tokens(format_ids)) + numbered


class _StreamShape(CausalShape):
    columns = CausalShape.columns | {"format_ids", "segment_ids", "countdown_ids", "tune_ids"}
    untrimmed = frozenset({"tune_ids"})
    is_probed = False


CAUSAL_SHAPES[SongNetConfig.model_type] = _StreamShape
AutoConfig.register(SongNetConfig.model_type, SongNetConfig, exist_ok=True)
AutoModelForCausalLM.register(SongNetConfig, SongNetForCausalLM, exist_ok=True)


# Starts SongNet off with like embeddings for characters that rhyme.
# Nothing in a character shows its sound. From the usual start, a small model spends most of a short run finding out
# which of some 5,000 characters rhyme, before attending to earlier line ends can do it any good.


@torch.no_grad()
def new_songnet(scratch: Scratch, tokenizer: PreTrainedTokenizerBase) -> SongNetForCausalLM:
    """Each rhyme class gets a random vector. The embeddings are tied, so the output gets it too."""
    model = SongNetForCausalLM(SongNetConfig(**common_config(scratch, tokenizer), dropout=scratch.dropout))
    weight = model.tokens.weight
    shared = _SPREAD * torch.randn(RHYME_CLASSES, weight.shape[1])
    for token, index in tokenizer.get_vocab().items():
        if len(token) == 1 and (number := rhyme_class(token)) is not None:
            weight[index] += shared[number]
    return model


def token_ids(tokenizer: PreTrainedTokenizerBase, lines: Sequence[str]) -> list[int]:
    """One id for each character, a line end after each line, and the end token."""
    symbols = {BLANK: ANY_CHARACTER, RHYME: RHYME_SLOT}
    tokens = [token for line in lines for token in (*(symbols.get(each, each) for each in line), LINE_END)]
    return [*tokenizer.convert_tokens_to_ids(tokens), tokenizer.eos_token_id]


def streams(tokenizer: PreTrainedTokenizerBase, pattern: Pattern) -> dict[str, list[int]]:
    segments, countdowns = [], []
    for number, line in enumerate(pattern.lines):
        segments += [_FIRST_NUMBER + number] * len(line) + [_AT_LINE_END]
        countdowns += [_FIRST_NUMBER + left for left in reversed(range(len(line)))] + [_AT_LINE_END]
    return {
        "format_ids": token_ids(tokenizer, pattern.lines),
        "segment_ids": [*segments, _AT_END],
        "countdown_ids": [*countdowns, _AT_END],
        "tune_ids": tokenizer.convert_tokens_to_ids(list(pattern.tune)) or [tokenizer.pad_token_id],
    }
