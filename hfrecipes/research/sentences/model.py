"""Models that predict a next sentence's vector from those before it. Each holds its sentence encoder."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoConfig, AutoModel, PreTrainedConfig, PreTrainedModel, initialization
from transformers.modeling_outputs import SequenceClassifierOutput


class _SentenceConfig(PreTrainedConfig):
    sub_configs: ClassVar[dict[str, Any]] = {"text_config": AutoConfig}

    text_config: Any = None
    """The encoder's."""
    dropout: float = 0.1
    initializer_range: float = 0.02

    def __post_init__(self, **kwargs: Any) -> None:
        if not isinstance(self.text_config, PreTrainedConfig):
            self.text_config = AutoConfig.for_model(**(self.text_config or {"model_type": "bert"}))
        super().__post_init__(**kwargs)


class CoherenceConfig(_SentenceConfig):
    model_type = "coherence"

    layers: int = 1
    sentences: int = 20
    """The most that it reads at once."""


class NextSentenceConfig(_SentenceConfig):
    model_type = "next_sentence"

    context: int = 4
    """How many sentences it reads."""


class SentenceModel(PreTrainedModel):
    """Before training, it predicts the mean of the context, which is the baseline that it has to beat."""

    predictor_class: ClassVar[type[nn.Module]]
    base_model_prefix = "encoder"
    _supports_sdpa = True
    supports_gradient_checkpointing = True

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.encoder = AutoModel.from_config(config.text_config)
        self.predictor = self.predictor_class(config)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, _Silent):
            initialization.zeros_(module.weight)

    def get_input_embeddings(self) -> nn.Module:
        return self.encoder.get_input_embeddings()

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.encoder.set_input_embeddings(value)

    def embed(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """A unit vector for each row: the mean of its tokens' states, as sentence-transformers takes it."""
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        states = self.encoder(input_ids, attention_mask=mask).last_hidden_state.float()
        return functional.normalize((states * mask[:, :, None]).sum(1), dim=1)

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **kwargs: Any) -> Any:
        """The rows are the sentences of one text. `logits[i, j]` is how well sentence j follows those up to i."""
        vectors = self.embed(input_ids, attention_mask).to(next(self.predictor.parameters()).dtype)
        fits = self.predictor(vectors[None]) @ vectors.T - self.penalties(vectors[None])
        return SequenceClassifierOutput(logits=fits[0])

    def penalties(self, vectors: Tensor) -> Tensor:
        """(texts, i, j): what sentence j loses as the one to follow those up to i."""
        return vectors.new_zeros(())


class _Silent(nn.Linear):
    """A layer that starts at zero."""


class _Gates(_Silent):
    """Weights for the context by its age, which carry over to a topic that training never saw. They start at 1."""

    def forward(self, states: Tensor) -> Tensor:
        # Adam moves each weight about equally fast, and a lone bias has much further to go than a row of weights.
        return 1 + functional.linear(states, self.weight, 30 * self.bias)


def context_mean(vectors: Tensor, size: int) -> Tensor:
    """(texts, sentences, width): at each sentence, the direction of the mean of the last `size` up to it."""
    return functional.normalize(_recent(vectors, size).sum(2), dim=-1)


def _recent(vectors: Tensor, size: int) -> Tensor:
    """(texts, sentences, size, width): the last `size` vectors up to each, oldest first, zeros before the start."""
    return functional.pad(vectors, (0, 0, size - 1, 0)).unfold(1, size, 1).transpose(2, 3)


class _Transformer(nn.Module):
    """A causal Transformer over sentence vectors. It returns unit vectors, so that products are cosines."""

    def __init__(self, config: CoherenceConfig) -> None:
        super().__init__()
        width, self.size = config.text_config.hidden_size, config.sentences
        heads = config.text_config.num_attention_heads
        self.positions = nn.Embedding(self.size, width)
        settings: dict[str, Any] = {"activation": "gelu", "batch_first": True, "norm_first": True}
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 2 * width, config.dropout, **settings)
            for _ in range(config.layers)
        )
        self.norm = nn.LayerNorm(width)
        self.out = _Silent(width, width)
        self.gates = _Gates(width, self.size)

    def forward(self, vectors: Tensor) -> Tensor:
        count, width = vectors.shape[1:]
        states = vectors * width**0.5 + self.positions.weight[:count]
        later = torch.ones(count, count, dtype=torch.bool, device=vectors.device).triu(1)
        for layer in self.layers:
            states = layer(states, later)
        states = self.norm(states)
        mixed = torch.einsum("tsa,tsaw->tsw", self.gates(states).to(vectors.dtype), _recent(vectors, self.size))
        return functional.normalize(functional.normalize(mixed, dim=-1) + self.out(states) / width**0.5, dim=-1)


class _Perceptron(nn.Module):
    """A residual MLP over the last few vectors, laid end to end (Ippolito, Grangier, Eck and Callison-Burch, 2020)."""

    def __init__(self, config: NextSentenceConfig) -> None:
        super().__init__()
        width, self.size = config.text_config.hidden_size, config.context
        self.first = nn.Linear(self.size * width, 2 * width)
        self.block = nn.Sequential(
            nn.LayerNorm(2 * width), nn.Linear(2 * width, 2 * width), nn.GELU(), nn.Dropout(config.dropout)
        )
        self.norm, self.dropout = nn.LayerNorm(2 * width), nn.Dropout(config.dropout)
        self.out = _Silent(2 * width, width)
        self.gates = _Gates(2 * width, self.size)

    def forward(self, vectors: Tensor) -> Tensor:
        recent, width = _recent(vectors, self.size), vectors.shape[-1]
        states = self.first(self.dropout(recent.flatten(2) * width**0.5))
        states = self.norm(states + self.block(states))
        weights = self.gates(states) / self.size
        return torch.einsum("tsa,tsaw->tsw", weights.to(vectors.dtype), recent) + self.out(states) / width


class CoherenceModel(SentenceModel):
    config_class = CoherenceConfig
    predictor_class = _Transformer

    def penalties(self, vectors: Tensor) -> Tensor:
        """For repeating the context: from 0 at a cosine of 0.9 to one of its sentences, to 1 for the very same.

        A next sentence resembles the last one. Left to rule the last one out by its prediction alone, the model
        learns to point away from it, and then tells the order no better than chance.
        """
        return 10 * ((vectors @ vectors.mT).cummax(1).values - 0.9).relu()


class NextSentenceModel(SentenceModel):
    config_class = NextSentenceConfig
    predictor_class = _Perceptron


for _model in (CoherenceModel, NextSentenceModel):
    AutoConfig.register(_model.config_class.model_type, _model.config_class, exist_ok=True)
    AutoModel.register(_model.config_class, _model, exist_ok=True)
