"""Makes a model with random weights and a tokenizer of its own, which a run then treats as its base."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForPreTraining, ElectraConfig, GPT2Config

from hfrecipes.models.locality import SPREAD, attend_to_neighbours
from hfrecipes.models.opening import open_model
from hfrecipes.models.reformer import reformer_config
from hfrecipes.models.rhymes import group_by_rhyme
from hfrecipes.models.songnet import SongNetConfig
from hfrecipes.models.spec import ModelSpec
from hfrecipes.models.vocabulary import build_tokenizer
from hfrecipes.recipe.spec import Pretrained, Scratch


def build_scratch(scratch: Scratch, texts: Callable[[], Iterable[str]], symbols: Sequence[str], seed: int) -> ModelSpec:
    tokenizer = build_tokenizer(scratch, texts, symbols)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        auto_class = AutoModelForPreTraining if scratch.architecture == "electra" else AutoModelForCausalLM
        model = auto_class.from_config(_config(scratch, tokenizer))
        if scratch.architecture == "electra":
            attend_to_neighbours(model.electra)
        elif scratch.architecture == "songnet":
            group_by_rhyme(model, tokenizer)
    if model.can_generate():
        unwritten = [tokenizer.pad_token_id, tokenizer.unk_token_id, tokenizer.bos_token_id]
        model.generation_config.suppress_tokens = unwritten
    folder = tempfile.TemporaryDirectory(prefix="hfrecipes-", ignore_cleanup_errors=True)
    model.should_save_on_this_rank = lambda _: True  # Under a launcher, each process needs a copy of its own.
    model.save_pretrained(folder.name)
    tokenizer.save_pretrained(folder.name)
    name = f"a new {scratch.architecture} of {model.num_parameters() / 1e6:.1f}M random weights"
    return dataclasses.replace(open_model(Pretrained(folder.name)), name=name, scratch_folder=folder)


def _config(scratch: Scratch, tokenizer: Any) -> Any:
    shared = {
        "vocab_size": len(tokenizer),
        "hidden_size": scratch.width,
        "num_hidden_layers": scratch.depth,
        "num_attention_heads": scratch.heads,
        "max_position_embeddings": scratch.context,
        "vocabulary_from_corpus": True,
        **{name: getattr(tokenizer, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")},
    }
    if scratch.architecture == "songnet":
        return SongNetConfig(**shared, dropout=scratch.dropout)
    # No dropout inside attention, which would rule out its fused kernel on a CPU.
    if scratch.architecture == "reformer":
        return reformer_config(scratch.dropout, **shared)
    if scratch.architecture == "electra":
        sizes = {
            "embedding_size": min(scratch.width, 128),
            "intermediate_size": 4 * scratch.width,
            "initializer_range": SPREAD,
        }
        return ElectraConfig(**shared, **sizes, hidden_dropout_prob=scratch.dropout, attention_probs_dropout_prob=0.0)
    dropout = {"embd_pdrop": scratch.dropout, "resid_pdrop": scratch.dropout, "attn_pdrop": 0.0}
    return GPT2Config(**shared, **dropout, activation_function="gelu")
