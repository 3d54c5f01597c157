"""Starts SongNet off with like embeddings for characters that rhyme.

Nothing in a character shows its sound. From the usual start, a small model spends most of a short run finding out which
of some 5,000 characters rhyme, before attending to earlier line ends can do it any good.
"""

from typing import Any

import torch

from hfrecipes.language.ci import RHYME_CLASSES, rhyme_class

_SPREAD = 0.04


@torch.no_grad()
def group_by_rhyme(model: Any, tokenizer: Any) -> None:
    """Adds a random vector for each rhyme class. The embeddings are tied, so the output gets it too."""
    weight = model.get_input_embeddings().weight
    shared = _SPREAD * torch.randn(RHYME_CLASSES, weight.shape[1])
    for token, index in tokenizer.get_vocab().items():
        if len(token) == 1 and (number := rhyme_class(token)) is not None:
            weight[index] += shared[number]
