"""Makes a model with random weights and a tokenizer of its own, which a run then treats as its base."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterable, Sequence

import torch

from hfrecipes.data.records import READING_VERSION
from hfrecipes.modeling.architectures import ARCHITECTURES
from hfrecipes.modeling.opening import open_model
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.modeling.vocabulary import build_tokenizer
from hfrecipes.recipe.spec import Pretrained, Scratch


def build_scratch(
    scratch: Scratch,
    texts: Callable[[], Iterable[str]],
    symbols: Sequence[str],
    seed: int,
    reading: int = READING_VERSION,
) -> ModelSpec:
    tokenizer = build_tokenizer(scratch, texts, symbols, reading)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = ARCHITECTURES[scratch.architecture].new_model(scratch, tokenizer)
    if model.can_generate():
        unwritten = [tokenizer.pad_token_id, tokenizer.unk_token_id, tokenizer.bos_token_id]
        model.generation_config.suppress_tokens = unwritten
    folder = tempfile.TemporaryDirectory(prefix="hfrecipes-", ignore_cleanup_errors=True)
    model.should_save_on_this_rank = lambda _: True  # Under a launcher, each process needs a copy of its own.
    model.save_pretrained(folder.name)
    tokenizer.save_pretrained(folder.name)
    name = f"a new {scratch.architecture} of {model.num_parameters() / 1e6:.1f}M random weights"
    return dataclasses.replace(open_model(Pretrained(folder.name)), name=name, scratch_folder=folder)
