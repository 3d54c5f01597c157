"""Starts SongNet off with like embeddings for characters that rhyme.

Nothing in a character shows its sound. From the usual start, a small model spends most of a short run finding out which
of some 5,000 characters rhyme, before attending to earlier line ends can do it any good.
"""

import torch
from transformers import PreTrainedTokenizerBase

from hfrecipes.modeling.architectures import common_config
from hfrecipes.recipe.spec import Scratch
from hfrecipes.research.songnet.model import SongNetConfig, SongNetForCausalLM
from hfrecipes.research.songnet.patterns import RHYME_CLASSES, rhyme_class

_SPREAD = 0.04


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
