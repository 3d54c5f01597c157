"""Predict which sentence comes next, from sentence vectors."""

import copy
import logging
import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from transformers import AutoModel

from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.language.sentences import split_sentences
from hfrecipes.models.kinds import require_kind
from hfrecipes.models.sentences import CoherenceModel, NextSentenceModel, context_mean
from hfrecipes.models.spec import ModelSpec
from hfrecipes.objectives.base import Encoded, Example, Objective, Prediction, Usage, text_field
from hfrecipes.objectives.options import GenerationOptions
from hfrecipes.scoring.sentences import CoherenceScorer, NextSentenceScorer, Sentence, SentenceVectors, unflatten
from hfrecipes.scoring.sums import UNSCORED, Scorer

logger = logging.getLogger("hfrecipes")

PASSAGE = 20
"""The most sentences in an example."""
FEWEST = 5

_USAGE = """\
import hfrecipes.models  # Registers the architecture.
from transformers import AutoModel, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModel.from_pretrained(name)
sentences = ["Fill the kettle.", "Wait until it boils.", "Pour the water on the tea.", "The bus was late."]
fit = model(**tokenizer(sentences, padding=True, return_tensors="pt")).logits
print(sentences[2 + fit[1, 2:].argmax()])  # fit[i, j] is how well sentence j follows those up to i.
"""


@dataclass(frozen=True, kw_only=True)
class _Sentences(Objective):
    """Reads the field `text`. `max_length` is the most tokens of one sentence."""

    scale: float = 20.0
    """Products of unit vectors are multiplied by this before the softmax."""
    dropout: float = 0.1

    architecture: ClassVar[Any]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scale <= 0 or not 0 <= self.dropout < 1:
            raise UserError("objective.scale must be above 0, and objective.dropout from 0 to below 1.")

    def model_class(self, spec: ModelSpec) -> Any:
        own = self.architecture.config_class.model_type
        require_kind(spec, "masked", own, example="sentence-transformers/all-MiniLM-L6-v2")
        return AutoModel

    def load(self, spec: ModelSpec, dtype: torch.dtype, *, announce: bool = False) -> Any:
        loaded = super().load(spec, dtype)
        if isinstance(loaded, self.architecture):
            return loaded
        if announce:
            logger.info(f"{spec.name} gets a new predictor, which starts as the mean of the sentences so far.")
        config = self.architecture.config_class(text_config=copy.deepcopy(loaded.config), dropout=self.dropout)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            model = self.architecture(config).to(dtype)
        model.encoder, model.config.text_config = loaded, loaded.config
        return model.eval()

    def _tokens(self, sentences: Sequence[str], spec: ModelSpec) -> tuple[list[Sentence], bool]:
        """Each sentence's tokens, and whether any was cut."""
        (before, after), window = spec.wrapping, self.window(spec)
        tokenizer = spec.tokenizer_for(*sentences)
        bare = tokenizer(list(sentences), add_special_tokens=False, verbose=False)["input_ids"] if sentences else []
        room = window - len(before) - len(after)
        return [(*before, *ids[:room], *after) for ids in bare], any(len(ids) > room for ids in bare)

    def _passages(self, row: Row, spec: ModelSpec, *, first: int, overlap: int, spare: int) -> Encoded:
        """Even passages. Predictions start after sentence `first`, and the last `spare` sentences are none's target."""
        sentences, cut = self._tokens(split_sentences(text_field(row, "text")), spec)
        if len(sentences) < FEWEST:
            return Encoded([], dropped=f"fewer than {FEWEST} sentences")
        fresh = len(sentences) - overlap
        parts = math.ceil(fresh / (PASSAGE - overlap))
        examples = []
        for part in range(parts):
            passage = sentences[fresh * part // parts : fresh * (part + 1) // parts + overlap]
            labels = [at + 1 if first <= at < len(passage) - 1 - spare else UNSCORED for at in range(len(passage))]
            examples.append(_flattened(passage, "input_ids", "lengths") | {"labels": labels})
        return Encoded(examples, cut)

    def show(self, example: Example, spec: ModelSpec) -> str:
        sentences = enumerate(map(spec.spell, _sentences_of(example)))
        return "\n".join(f"⟦{text}⟧" if at in example["labels"] else text for at, text in sentences)

    def method(self, spec: ModelSpec) -> dict[str, Any]:
        return super().method(spec) | {"unit": "sentences", "baseline": "the cosine to the mean of the context"}

    def usage(self, spec: ModelSpec, row: Row) -> Usage:
        return Usage("sentence-similarity", _USAGE)


@dataclass(frozen=True, kw_only=True)
class Coherence(_Sentences):
    """Tells the next sentence from its neighbours, and from two further away."""

    scale: float = 5.0
    train_encoder: bool = False

    architecture = CoherenceModel

    def configure(self, model: Any, spec: ModelSpec) -> None:
        model.encoder.requires_grad_(self.train_encoder)

    def encode(self, row: Row, spec: ModelSpec, *, scoring: bool) -> Encoded:
        return self._passages(row, spec, first=0, overlap=2, spare=1)

    def scorer(self, model: Any, *, sharded: bool = False) -> Scorer:
        return CoherenceScorer(model, self.scale, partial(context_mean, size=PASSAGE))

    def watched(self, spec: ModelSpec) -> tuple[str, ...]:
        return ("order_accuracy", "hard_accuracy", "easy_accuracy", "accuracy", "loss")

    def predict(
        self, model: Any, spec: ModelSpec, rows: Sequence[Row], options: GenerationOptions
    ) -> list[list[Prediction]]:
        """The mean over sentences of how much better each fits its place than the text's sentences on average."""
        options.refuse_search("A coherence model", samples=False)
        vectors_of, results = SentenceVectors(model), []
        for row in rows:
            sentences = split_sentences(text_field(row, "text"))
            if len(sentences) < 2:
                results.append([Prediction("", "refused", "the text has fewer than 2 sentences")])
                continue
            (vectors,) = vectors_of([self._tokens(sentences, spec)[0]]).to(model.dtype)
            windows = vectors[:-1].unfold(0, min(PASSAGE, len(vectors) - 1), 1).mT
            predicted = model.predictor(windows)
            predicted = torch.cat([predicted[0], predicted[1:, -1]])
            fits = (predicted * (vectors[1:] - vectors.mean(0))).sum(1) - model.penalties(vectors[None])[0].diagonal(1)
            at = int(fits.argmin())
            weakest = f'weakest transition, {float(fits[at]):.3f}: "{sentences[at]}" → "{sentences[at + 1]}"'
            results.append([Prediction(f"{float(fits.mean()):.4f}", note=weakest)])
        return results

    def sample_input(self, row: Row) -> Row:
        return {"text": " ".join(split_sentences(row["text"])[:FEWEST])}


@dataclass(frozen=True, kw_only=True)
class NextSentence(_Sentences):
    """Ranks the next sentence among others from outside its passage, given the four before it."""

    candidates: int = 100
    """The true sentence and the wrong ones."""

    architecture = NextSentenceModel
    without_lora = "its encoder is frozen, so that each vector is computed once"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.candidates < 2:
            raise UserError("objective.candidates must be at least 2.")

    def configure(self, model: Any, spec: ModelSpec) -> None:
        model.encoder.requires_grad_(False)

    def encode(self, row: Row, spec: ModelSpec, *, scoring: bool) -> Encoded:
        context = self.architecture.config_class.context
        return self._passages(row, spec, first=context - 1, overlap=context, spare=0)

    def drawer(self, examples: Iterable[Example], spec: ModelSpec) -> Callable[[Example, random.Random], Example]:
        passages = [_sentences_of(example) for example in examples]
        pool = sorted({sentence for passage in passages for sentence in passage})
        if any(len(set(passage)) == len(pool) for passage in passages):
            raise UserError(
                "There are no sentences to draw wrong candidates from: the training and the scored rows each need two "
                "different passages. Add data, or raise data.eval_size."
            )

        def draw(example: Example, rng: random.Random) -> Example:
            own = set(_sentences_of(example))
            drawn = rng.sample(pool, min(len(pool), self.candidates - 1 + len(own)))
            negatives = [sentence for sentence in drawn if sentence not in own][: self.candidates - 1]
            return example | _flattened(negatives, "negative_ids", "negative_lengths")

        return draw

    def scorer(self, model: Any, *, sharded: bool = False) -> Scorer:
        return NextSentenceScorer(model, self.scale, partial(context_mean, size=model.config.context))

    def watched(self, spec: ModelSpec) -> tuple[str, ...]:
        return ("mrr", "accuracy", "recall_at_10", "loss")

    def method(self, spec: ModelSpec) -> dict[str, Any]:
        return super().method(spec) | {"candidates": self.candidates}

    def predict(
        self, model: Any, spec: ModelSpec, rows: Sequence[Row], options: GenerationOptions
    ) -> list[list[Prediction]]:
        """The input is "text | candidate | candidate". The first sample is the best candidate, and so on."""
        options.refuse_search("A next-sentence model")
        vectors_of, results = SentenceVectors(model), []
        for row in rows:
            text, *offered = (part.strip() for part in (row.get("source") or text_field(row, "text")).split(" | "))
            context, offered = split_sentences(text)[-model.config.context :], [each for each in offered if each]
            if not context or len(offered) < options.samples:
                reason = f'it takes a text and {options.samples} or more candidates: "text | candidate | candidate"'
                results.append([Prediction("", "refused", reason)] * options.samples)
                continue
            (vectors,) = vectors_of([self._tokens(context + offered, spec)[0]]).to(model.dtype)
            predicted = model.predictor(vectors[None, : len(context)])[0, -1]
            best = (self.scale * vectors[len(context) :] @ predicted).softmax(0).topk(options.samples)
            ranked = zip(best.values.tolist(), best.indices.tolist(), strict=True)
            results.append([Prediction(offered[at], note=f"probability {share:.3f}") for share, at in ranked])
        return results

    def sample_input(self, row: Row) -> Row:
        sentences = split_sentences(row["text"])
        return {"text": " | ".join([" ".join(sentences[:2]), *sorted({sentences[2], *sentences[-2:]})])}


def _flattened(sentences: Sequence[Sentence], ids: str, lengths: str) -> Example:
    return {ids: [token for sentence in sentences for token in sentence], lengths: [len(each) for each in sentences]}


def _sentences_of(example: Example) -> list[Sentence]:
    return unflatten(torch.tensor([example["input_ids"]]), torch.tensor([example["lengths"]]))[0]
