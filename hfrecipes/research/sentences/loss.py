"""The loss of a model that predicts the next sentence's vector: how it ranks that among candidates."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hfrecipes.compute.batch import UNSCORED, Batch, pad
from hfrecipes.compute.encoders import encoder_passes, packed_body
from hfrecipes.compute.packing import plan_passes
from hfrecipes.losses.base import Loss, Sums, sum_by_example
from hfrecipes.modeling.loading import bare_model
from hfrecipes.modeling.weights import weights_digest
from hfrecipes.research.sentences.model import context_mean

Sentence = tuple[int, ...]
Compare = Callable[[Tensor, Tensor | int], Tensor]

_TOKENS_A_PASS = 4096


class SentenceVectors:
    """Encodes sentences. A frozen encoder sees each of them once, without dropout and in its own precision."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = bare_model(model)
        self.frozen = not any(weight.requires_grad for weight in self.model.encoder.parameters())
        self._known = _cache_for(_identity(self.model.encoder)) if self.frozen else {}

    def __call__(self, texts: Sequence[Sequence[Sentence]]) -> Tensor:
        """(texts, sentences, width), with zeros after a text's last sentence."""
        known = self._known if self.frozen else {}
        if new := list(dict.fromkeys(sentence for text in texts for sentence in text if sentence not in known)):
            known.update(self._encode_frozen(new) if self.frozen else self._encode(new))
        return nn.utils.rnn.pad_sequence([torch.stack([known[each] for each in text]) for text in texts], True)

    def _encode_frozen(self, sentences: list[Sentence]) -> dict[Sentence, Tensor]:
        self.model.encoder.eval()
        with torch.no_grad(), torch.autocast(self.model.device.type, enabled=False):
            return self._encode(sentences)

    def _encode(self, sentences: list[Sentence]) -> dict[Sentence, Tensor]:
        encoder, vectors = self.model.encoder, dict[Sentence, Tensor]()
        for rows in encoder_passes(encoder, [len(sentence) for sentence in sentences], _TOKENS_A_PASS):
            chosen = [sentences[row] for row in rows]
            ids = pad(chosen, -1).to(encoder.device)
            with packed_body(encoder):
                vectors |= dict(zip(chosen, self.model.embed(ids.clamp(min=0), (ids >= 0).long()), strict=True))
        return vectors


def _identity(encoder: PreTrainedModel) -> tuple[str, str]:
    weights = (weight for name, weight in encoder.named_parameters() if "pooler" not in name)
    return str(encoder.device), weights_digest(weights)


@lru_cache(maxsize=1)
def _cache_for(encoder: tuple[str, str]) -> dict[Sentence, Tensor]:
    """A run loads the same encoder three times: to score its base, to train, and to score its export."""
    return {}


def unflatten(ids: Tensor, lengths: Tensor) -> list[list[Sentence]]:
    """Each row's sentences, from its tokens laid end to end and the sentences' lengths."""
    texts = []
    for tokens, sizes in zip(ids.tolist(), lengths.tolist(), strict=True):
        ends = torch.tensor(sizes).cumsum(0).tolist()
        texts.append([tuple(tokens[end - size : end]) for size, end in zip(sizes, ends, strict=True) if size])
    return texts


class _SentenceLoss(Loss):
    """A batch has `input_ids`, `lengths`, and `labels`: for each sentence, the number of the one to predict there."""

    def __init__(self, model: PreTrainedModel, scale: float, context: int) -> None:
        self.model, self.scale, self.context = bare_model(model), scale, context
        self.vectors = SentenceVectors(model)

    def passes(self, batch: Batch, token_budget: int) -> list[list[int]]:
        if self.vectors.frozen:
            return super().passes(batch, token_budget)
        return plan_passes(batch["lengths"].sum(1).tolist(), token_budget, None)

    @abstractmethod
    def _comparison(self, batch: Batch, vectors: Tensor) -> Compare:
        """From the predictions and the penalties to (scored, candidates) products, with the true sentence first."""

    @abstractmethod
    def _ranks(self, products: Tensor) -> dict[str, Tensor]:
        """The metrics of each prediction. A tie with the true sentence counts against it."""

    @abstractmethod
    def _chances(self, products: Tensor) -> dict[str, Tensor]:
        """What a random ranking would make of `_ranks`, on average."""

    def sums(self, batch: Batch, label_smoothing: float = 0.0) -> Sums:
        vectors = self.vectors(unflatten(batch["input_ids"], batch["lengths"]))
        batch = batch | {"labels": batch["labels"][:, : vectors.shape[1]]}
        compare = self._comparison(batch, vectors)
        predicted = self.model.predictor(vectors.to(next(self.model.predictor.parameters()).dtype)).float()
        with torch.autocast(vectors.device.type, enabled=False):
            products = compare(predicted, self.model.penalties(vectors))
        loss = -(self.scale * products).log_softmax(1)[:, 0]
        if label_smoothing:
            spread = -(self.scale * products).log_softmax(1).masked_fill(products.isinf(), torch.nan).nanmean(1)
            loss = (1 - label_smoothing) * loss + label_smoothing * spread
        metrics = {"loss": loss, **self._ranks(products)}
        if not self.model.training:
            by_mean = compare(context_mean(vectors, self.context), 0)
            baselines = {"baseline": self._ranks(by_mean), "chance": self._chances(products)}
            metrics |= {f"{kind}_{name}": each for kind, found in baselines.items() for name, each in found.items()}
        example = torch.nonzero(batch["labels"] != UNSCORED)[:, 0]
        return Sums(loss.sum(), sum_by_example(metrics, example, len(vectors)))


def candidates(true: int, count: int) -> list[int]:
    """Sentence numbers: the true one, those just before and after it, and one about five away on either side.

    Where a side has none at least three away, the other side gives both.
    """
    far = sorted((at for at in range(count) if abs(at - true) > 1), key=lambda at: abs(abs(at - true) - 5))
    sides = ([at for at in far if at <= true - 3][:1], [at for at in far if at >= true + 3][:1])
    return [true, true - 1, true + 1, *list(dict.fromkeys([*sides[0], *sides[1], *far]))[:2]]


class CoherenceLoss(_SentenceLoss):
    def _comparison(self, batch: Batch, vectors: Tensor) -> Compare:
        scored, counts = batch["labels"] != UNSCORED, (batch["lengths"] > 0).sum(1).tolist()
        places = zip(torch.nonzero(scored)[:, 0].tolist(), batch["labels"][scored].tolist(), strict=True)
        chosen = torch.tensor([candidates(true, counts[row]) for row, true in places], dtype=torch.long).view(-1, 5)
        return lambda predicted, less: (predicted @ vectors.mT - less)[scored].gather(1, chosen.to(vectors.device))

    def _ranks(self, products: Tensor) -> dict[str, Tensor]:
        beaten = products[:, :1] > products[:, 1:]
        return {
            "accuracy": beaten.all(1),
            "easy_accuracy": beaten[:, 2:].all(1),
            "hard_accuracy": beaten[:, :2].all(1),
            "order_accuracy": beaten[:, 1],
        }

    def _chances(self, products: Tensor) -> dict[str, Tensor]:
        ways = {"accuracy": 5, "easy_accuracy": 3, "hard_accuracy": 3, "order_accuracy": 2}
        return {name: torch.full((len(products),), 1 / count, dtype=torch.float64) for name, count in ways.items()}


class NextSentenceLoss(_SentenceLoss):
    """A batch also has `negative_ids` and `negative_lengths`: the wrong candidates for all of a row's predictions."""

    def _comparison(self, batch: Batch, vectors: Tensor) -> Compare:
        scored = batch["labels"] != UNSCORED
        negatives = self.vectors(unflatten(batch["negative_ids"], batch["negative_lengths"]))
        absent = batch["negative_lengths"][:, None, : negatives.shape[1]] == 0

        def compare(predicted: Tensor, less: Tensor | int) -> Tensor:
            true = (predicted * vectors.roll(-1, 1)).sum(-1, keepdim=True)
            return torch.cat([true, (predicted @ negatives.mT).masked_fill(absent, -torch.inf)], dim=-1)[scored]

        return compare

    def _ranks(self, products: Tensor) -> dict[str, Tensor]:
        rank = (products >= products[:, :1]).sum(1)
        return {"accuracy": rank == 1, "recall_at_10": rank <= 10, "mrr": 1 / rank}

    def _chances(self, products: Tensor) -> dict[str, Tensor]:
        count = (~products.isinf()).sum(1).cpu()
        harmonic = (1 / torch.arange(1, products.shape[1] + 1, dtype=torch.float64)).cumsum(0)
        shares = {"accuracy": torch.ones(len(count)), "recall_at_10": count.clamp(max=10), "mrr": harmonic[count - 1]}
        return {name: values.double() / count for name, values in shares.items()}
