"""The architectures that can start from random weights. The research systems add theirs on import."""

from collections.abc import Callable
from dataclasses import dataclass

from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedModel, PreTrainedTokenizerBase

from hfrecipes.recipe.spec import Scratch


@dataclass(frozen=True)
class Architecture:
    new_model: Callable[[Scratch, PreTrainedTokenizerBase], PreTrainedModel]
    causal_class: type[PreTrainedModel] | None = None
    """Loaded in place of transformers' own class."""
    unused_weights: tuple[str, ...] = ()
    """These are frozen, since DDP would wait for their gradients."""


def common_config(scratch: Scratch, tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    return {
        "vocab_size": len(tokenizer),
        "hidden_size": scratch.width,
        "num_hidden_layers": scratch.depth,
        "num_attention_heads": scratch.heads,
        "max_position_embeddings": scratch.context,
        "vocabulary_from_corpus": True,
        **{name: getattr(tokenizer, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")},
    }


def _new_gpt2(scratch: Scratch, tokenizer: PreTrainedTokenizerBase) -> PreTrainedModel:
    # Dropout inside attention would rule out its fused kernel on a CPU.
    dropout = {"embd_pdrop": scratch.dropout, "resid_pdrop": scratch.dropout, "attn_pdrop": 0.0}
    return GPT2LMHeadModel(GPT2Config(**common_config(scratch, tokenizer), **dropout, activation_function="gelu"))


ARCHITECTURES = {"gpt2": Architecture(_new_gpt2)}
