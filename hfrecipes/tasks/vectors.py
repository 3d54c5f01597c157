"""A frozen model's vector for each text. They are cached by content, so that a later run reads only new texts."""

import io
import os
import uuid
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from hfrecipes import ranks
from hfrecipes.compute.batch import Batch, to_device
from hfrecipes.data import store
from hfrecipes.errors import writing_to
from hfrecipes.modeling.loading import last_layer
from hfrecipes.modeling.weights import weights_digest
from hfrecipes.runs.writing import write_atomically
from hfrecipes.tasks.encoding import Example, TokenSequence, collate
from hfrecipes.terminal import progress_bar

Matrix = NDArray[np.float32]

_TOKENS_A_BATCH = 2048
_BATCHES_A_FILE = 32
"""A run that is killed loses no more than these."""


@dataclass(frozen=True)
class TextVectors:
    """A vector for each distinct sequence of some examples."""

    vectors: Matrix
    texts: list[list[int]]
    """Each example's rows of `vectors`: its own, or else the empty text's and those of its pieces."""
    has_bias: bool = True
    """Whether the layer that reads them has one. A causal model's has none."""

    def __getitem__(self, examples: np.ndarray) -> "TextVectors":
        return replace(self, texts=[self.texts[at] for at in np.arange(len(self.texts))[examples]])

    def with_texts(self, more: Matrix) -> "TextVectors":
        added = [[len(self.vectors) + at] for at in range(len(more))]
        return replace(self, vectors=np.concatenate([self.vectors, more]), texts=self.texts + added)

    def means(self) -> Matrix:
        """One vector for each example."""
        means = self.vectors[[rows[0] for rows in self.texts]]
        for at, rows in enumerate(self.texts):
            if len(rows) > 1:
                means[at] = self.vectors[rows[1:]].mean(0)
        return means


def mean_vectors(model: PreTrainedModel, examples: Sequence[Example], pad_id: int, label: str) -> TextVectors | None:
    """The mean of each sequence's token vectors from the model's body. None if it has no vector for each token."""
    both = _read_each(model, examples, pad_id, label)
    means = both.vectors[:, last_layer(model).in_features :]
    return replace(both, vectors=means) if means.size and np.isfinite(means).all() else None


def head_inputs(model: PreTrainedModel, examples: Sequence[Example], pad_id: int, label: str) -> TextVectors:
    """What the model's last layer reads."""
    both, head = _read_each(model, examples, pad_id, label), last_layer(model)
    return replace(both, vectors=both.vectors[:, : head.in_features], has_bias=head.bias is not None)


@torch.no_grad()
def _read_batch(model: PreTrainedModel, batch: Batch) -> Tensor:
    """Each row's input to the last layer, and after it the mean of its tokens, so that one pass serves both uses."""
    seen, mask, head = {"states": torch.empty(0)}, batch["attention_mask"][..., None], last_layer(model)
    with (
        model.base_model.register_forward_hook(lambda module, inputs, output: seen.update(states=output[0])),
        head.register_forward_pre_hook(lambda module, inputs: seen.update(head=inputs[0])),
    ):
        model(**batch)
    # A causal model's head reads every token, and answers by the last.
    of_head = seen["head"].float().reshape(len(mask), -1, head.in_features)[:, -1]
    if seen["states"].shape[:2] != mask.shape[:2]:
        return of_head
    return torch.cat([of_head, (seen["states"].float() * mask).sum(1) / mask.sum(1)], 1)


def _read_each(model: PreTrainedModel, examples: Sequence[Example], pad_id: int, label: str) -> TextVectors:
    """Without a label, there is no progress bar."""
    cache = _cache_of(model)
    sequences: dict[str, TokenSequence] = {}
    keys = [[store.digest(each.input_ids, each.features) for each in example.sequences] for example in examples]
    for example, its_keys in zip(examples, keys, strict=True):
        sequences.update(zip(its_keys, example.sequences, strict=True))
    vectors = ranks.on_main(partial(_load, cache, sequences.keys()))
    batches = _batches({key: sequence for key, sequence in sequences.items() if key not in vectors})

    def one_batch(number: int) -> Matrix:
        batch = to_device(collate([Example((sequences[key],)) for key in batches[number]], pad_id), model.device)
        bar.update(min(len(batches[number]) * ranks.world_size(), bar.total - bar.n))
        return _read_batch(model, batch).cpu().numpy()

    with progress_bar(label, len(sequences) - len(vectors), hidden=not (label and batches)) as bar:
        for first in range(0, len(batches), _BATCHES_A_FILE):
            numbers = range(len(batches))[first : first + _BATCHES_A_FILE]
            new_keys = [key for number in numbers for key in batches[number]]
            new_vectors = np.concatenate(ranks.in_turns(numbers, one_batch))
            ranks.on_main(partial(_save, cache, new_keys, new_vectors))
            vectors.update(zip(new_keys, new_vectors, strict=True))
    rows = {key: at for at, key in enumerate(sequences)}
    return TextVectors(np.stack([vectors[key] for key in rows]), [[rows[key] for key in each] for each in keys])


def _batches(sequences: dict[str, TokenSequence]) -> list[list[str]]:
    """Sequences of one length go together, so nothing is padded."""
    by_length: dict[int, list[str]] = {}
    for key, sequence in sequences.items():
        by_length.setdefault(len(sequence.input_ids), []).append(key)
    batches = []
    for length, keys in sorted(by_length.items()):
        size = max(1, _TOKENS_A_BATCH // length)
        batches += [keys[first : first + size] for first in range(0, len(keys), size)]
    return batches


def _cache_of(model: PreTrainedModel) -> Path:
    """Named for all weights before the last layer, so that it serves whatever the labels are."""
    head = set(last_layer(model).parameters())
    body = weights_digest(weight for weight in model.parameters() if weight not in head)
    return store.cache_folder() / f"{store.VECTORS}{store.digest(model.config.model_type, body)}"


def _load(cache: Path, wanted: Collection[str]) -> dict[str, Matrix]:
    vectors: dict[str, Matrix] = {}
    for path in sorted(cache.glob("*.npz")):
        with suppress(OSError, ValueError, EOFError, BadZipFile), np.load(path) as stored:  # Then they are read again.
            keys = stored["keys"].tolist()
            if any(key in wanted for key in keys):
                vectors.update((key, each) for key, each in zip(keys, stored["vectors"], strict=True) if key in wanted)
                os.utime(cache)
    return vectors


def _save(cache: Path, keys: list[str], vectors: Matrix) -> None:
    content = io.BytesIO()
    np.savez(content, keys=keys, vectors=vectors)
    with writing_to(cache):
        cache.mkdir(exist_ok=True)
        write_atomically(cache / f"{uuid.uuid4().hex}.npz", content.getvalue())
