"""Each query picks its passage among all of a step (Henderson et al. 2017). Gradients are cached (Gao et al. 2021)."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from hfrecipes import ranks
from hfrecipes.compute.batch import UNSCORED, Batch, take_rows
from hfrecipes.compute.classifier import LEARNED_TOKENS
from hfrecipes.compute.encoders import token_states
from hfrecipes.compute.packing import plan_passes
from hfrecipes.losses.base import Loss, Sums, sum_by_example
from hfrecipes.modeling.embedding import Embedding
from hfrecipes.modeling.memory import token_budget

Key = tuple[int, ...]
_KEYED = ("input_ids", "attention_mask", "text", "labels")


class _Part(NamedTuple):
    """One batch of a step."""

    vectors: Tensor
    """(examples, texts, width)"""
    keys: list[list[Key]]
    """The tokens of each example's texts. An example that only fills the batch has none."""


def pooled(embedding: Embedding, batch: Batch, states: Iterable[tuple[list[int], Tensor]]) -> Tensor:
    """A vector for each row. `pooled` has the tokens that count."""
    found = [
        (rows, embedding.pool(each, batch["pooled"][rows, : each.shape[1]].to(each.device))) for rows, each in states
    ]
    order = torch.tensor([row for rows, _ in found for row in rows]).argsort()
    return torch.cat([vectors for _, vectors in found])[order]


class ContrastLoss(Loss):
    """A batch is (examples, sequences, tokens): a query, its passage, and any hard negatives.

    A long text is several sequences, its pieces. `text` numbers each sequence's text within its example.

    A step that needs several passes is first run with no gradient, which gives the loss's gradient for each vector.
    The passes then only carry that back, so the step is the same however it is divided. The model has no dropout.
    """

    def __init__(self, model: PreTrainedModel, embedding: Embedding, scale: float) -> None:
        self.model, self.embedding, self.scale = model, embedding, scale

    @property
    def compares_examples(self) -> bool:
        return True

    def passes(self, batch: Batch, token_budget: int) -> list[list[int]]:
        if "gradient" not in batch:
            return super().passes(batch, token_budget)
        return plan_passes(batch["attention_mask"].sum((1, 2)).tolist(), token_budget, None)

    def whole_step(self, batches: list[Batch], token_budget: int, label_smoothing: float) -> list[Batch]:
        if len(batches) == ranks.world_size() == 1 and batches[0]["attention_mask"].sum() <= token_budget:
            return batches
        with torch.no_grad():
            own = [_Part(self._vectors(batch).cpu(), _keys(batch)) for batch in batches]
        by_rank = ranks.from_all(own)
        parts = [part._replace(vectors=part.vectors.requires_grad_()) for each in by_rank for part in each]
        with torch.enable_grad():
            loss, right = self._contrast(parts, label_smoothing)
            gradients = torch.autograd.grad(loss.sum(), [part.vectors for part in parts])
        results = torch.stack([loss.detach(), right], 1).split([len(part.keys) for part in parts])
        first = sum(map(len, by_rank[: ranks.rank()]))
        return [
            batch | {"gradient": gradients[at].to(self.model.device), "results": results[at].to(self.model.device)}
            for at, batch in enumerate(batches, first)
        ]

    def sums(self, batch: Batch, label_smoothing: float = 0.0) -> Sums:
        vectors, real = self._vectors(batch), batch["labels"] != UNSCORED
        if "gradient" in batch:
            loss, right = batch["results"].unbind(1)
            carried = (vectors * batch["gradient"]).sum()
            total = loss.sum() + carried - carried.detach()
        else:
            loss, right = self._contrast([_Part(vectors, _keys(batch))], label_smoothing)
            total = loss.sum()
        return Sums(
            total, sum_by_example({"loss": loss[real], "accuracy": right[real]}, real.nonzero()[:, 0], len(real))
        )

    def _vectors(self, batch: Batch) -> Tensor:
        present = batch["attention_mask"].any(2)
        flat = {name: batch[name][present] for name in ("input_ids", "attention_mask", "pooled")}
        places = torch.stack([present.nonzero()[:, 0], batch["text"][present][:, 0]], 1).cpu()
        texts, counts = places.unique_consecutive(dim=0, return_counts=True)
        learned = torch.cat([_learned(sizes) for sizes in flat["attention_mask"].sum(1).cpu().split(counts.tolist())])
        found = self._each_vector(take_rows(flat, learned.nonzero()[:, 0].tolist()))
        if not learned.all():
            with torch.no_grad():
                others = self._each_vector(take_rows(flat, (~learned).nonzero()[:, 0].tolist()))
            found = torch.cat([found, others])[(~learned).argsort(stable=True).argsort()]
        if len(texts) < len(found):
            found = torch.stack([self.embedding.join(pieces) for pieces in found.split(counts.tolist())])
        # Every pass of a batch gives the same shape, which the batch's gradient has.
        vectors = found.new_zeros(*present.shape, found.shape[1])
        return vectors.index_put(tuple(texts.to(found.device).T), found)

    def _each_vector(self, rows: Batch) -> Tensor:
        return pooled(self.embedding, rows, token_states(self.model, rows, token_budget(self.model, self.model.device)))

    def _contrast(self, parts: Sequence[_Part], smoothing: float) -> tuple[Tensor, Tensor]:
        """Each example's loss, and whether its passage comes first.

        A passage counts once however often it occurs, and another passage of the same query is no negative.
        """
        examples = [
            pair for part in parts for pair in zip(part.keys, functional.normalize(part.vectors, dim=2), strict=True)
        ]
        candidates = {key: own[at] for keys, own in examples for at, key in enumerate(keys) if at}
        column, answers = {key: at for at, key in enumerate(candidates)}, dict[Key, set[int]]()
        real = [at for at, (keys, _) in enumerate(examples) if keys]
        zeros = sum(part.vectors.sum() * 0 for part in parts) + parts[0].vectors.new_zeros(len(examples))
        if not real:
            return zeros, zeros.detach()
        for query, passage, *_ in (examples[at][0] for at in real):
            answers.setdefault(query, set()).add(column[passage])
        targets = torch.tensor([column[examples[at][0][1]] for at in real])
        barred = torch.zeros(len(real), len(column), dtype=torch.bool)
        for row, at in enumerate(real):
            barred[row, list(answers[examples[at][0][0]] - {int(targets[row])})] = True
        targets, barred, places = (each.to(zeros.device) for each in (targets, barred, torch.tensor(real)))
        with torch.autocast(zeros.device.type, enabled=False):
            scores = (
                self.scale * torch.stack([examples[at][1][0] for at in real]) @ torch.stack([*candidates.values()]).T
            )
        logprobs = scores.masked_fill(barred, -torch.inf).log_softmax(1)
        spread = logprobs.masked_fill(barred, 0).sum(1) / (~barred).sum(1)
        loss = -(1 - smoothing) * logprobs.gather(1, targets[:, None])[:, 0] - smoothing * spread
        right = (logprobs.argmax(1) == targets).float()
        return zeros.index_add(0, places, loss), zeros.detach().index_add(0, places, right)


def _learned(lengths: Tensor) -> Tensor:
    """Which pieces of a text carry a gradient. Of a very long one, only some from all over it do, to bound memory."""
    return torch.arange(len(lengths)) % math.ceil(int(lengths.sum()) / LEARNED_TOKENS) == 0


def _keys(batch: Batch) -> list[list[Key]]:
    keys = []
    for ids, mask, numbers, label in zip(*(batch[name].cpu() for name in _KEYED), strict=True):
        tokens, owners = ids[mask.bool()], numbers[mask.bool()]
        texts = () if label == UNSCORED else tokens.split(owners.bincount().tolist())
        keys.append([tuple(text.tolist()) for text in texts])
    return keys
