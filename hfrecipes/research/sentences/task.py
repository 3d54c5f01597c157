"""Predict which sentence comes next, from sentence vectors."""

import copy
import logging
import math
import random
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from sentencex import segment
from transformers import AutoModel, PreTrainedModel

from hfrecipes.compute.batch import UNSCORED
from hfrecipes.data.clipping import clipped
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.generate.engine import Engine, batched
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.generate.predictor import Prediction, Usage, refused
from hfrecipes.losses.base import Loss
from hfrecipes.modeling.kinds import require_kind
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.research.sentences.loss import CoherenceLoss, NextSentenceLoss, Sentence, SentenceVectors, unflatten
from hfrecipes.research.sentences.model import CoherenceModel, NextSentenceConfig, NextSentenceModel, SentenceModel
from hfrecipes.tasks.base import Task
from hfrecipes.tasks.encoding import Draw, Encoded, Example, text_field
from hfrecipes.tasks.evaluator import Evaluator
from hfrecipes.tasks.objective import Objective

_HEADING = re.compile(r"^[ \t]*(=.*=|#+ .*)[ \t]*$", re.MULTILINE)  # MediaWiki's and Markdown's.
_PARAGRAPH_BREAK = re.compile(r"\n\s*\n")

logger = logging.getLogger("hfrecipes")

PASSAGE = 20
"""The most sentences in an example."""
FEWEST = 5
_METHOD = {"unit": "sentences", "baseline": "the cosine to the mean of the context"}

_USAGE = """\
import hfrecipes.models  # Registers the architecture.
from transformers import AutoModel, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModel.from_pretrained(name)
sentences = ["Fill the kettle.", "Wait until it boils.", "Pour the water on the tea.", "The bus was late."]
fit = model(**tokenizer(sentences, padding=True, return_tensors="pt")).logits
print(sentences[2 + fit[1, 2:].argmax()])  # fit[i, j] is how well sentence j follows those up to i.
"""


def split_sentences(text: str) -> list[str]:
    """Headings are left out. A single line break ends no sentence, since text is often wrapped."""
    sentences = []
    for paragraph in _PARAGRAPH_BREAK.split(_HEADING.sub("", text)):
        pieces: list[str] = []
        for piece in segment("en", paragraph):  # Its English rules also end a sentence at Chinese marks.
            if pieces and pieces[-1].endswith(".") and not piece[:1].isspace():  # As in WikiText's "0 @.@ 7".
                pieces[-1] += piece
            else:
                pieces.append(piece)
        sentences += [" ".join(piece.split()) for piece in pieces if any(map(str.isalnum, piece))]
    return sentences


@dataclass(frozen=True, kw_only=True)
class _Sentences(Objective):
    """Reads the field `text`. `max_length` is the most tokens of one sentence."""

    scale: float = 20.0
    """Products of unit vectors are multiplied by this before the softmax."""
    dropout: float = 0.1

    architecture: ClassVar[type[SentenceModel]]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scale <= 0 or not 0 <= self.dropout < 1:
            raise UserError("objective.scale must be above 0, and objective.dropout from 0 to below 1.")

    def model_class(self, spec: ModelSpec) -> Any:
        own = self.architecture.config_class.model_type
        require_kind(spec, "masked", own, example="sentence-transformers/all-MiniLM-L6-v2")
        return AutoModel


@dataclass(frozen=True, kw_only=True)
class Coherence(_Sentences):
    """Tells the next sentence from its neighbours, and from two further away."""

    scale: float = 5.0
    train_encoder: bool = False

    architecture = CoherenceModel

    def build_loss(self, model: PreTrainedModel, *, sharded: bool = False) -> Loss:
        return CoherenceLoss(model, self.scale, PASSAGE)

    def build_task(self, spec: ModelSpec) -> Task:
        names = ("order_accuracy", "hard_accuracy", "easy_accuracy", "accuracy", "loss")
        return _CoherenceRater(self, spec, Evaluator(names=names, method=_METHOD), self.train_encoder)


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

    def build_loss(self, model: PreTrainedModel, *, sharded: bool = False) -> Loss:
        return NextSentenceLoss(model, self.scale, model.config.context)

    def build_task(self, spec: ModelSpec) -> Task:
        names, method = ("mrr", "accuracy", "recall_at_10", "loss"), _METHOD | {"candidates": self.candidates}
        return _SentenceRanker(self, spec, Evaluator(names=names, method=method))


@dataclass
class _PassageTask(Task):
    """Even passages. Predictions start after sentence `first`, and the last `spare` sentences are no one's target."""

    settings: _Sentences
    train_encoder: bool = False

    first: ClassVar[int]
    overlap: ClassVar[int]
    spare: ClassVar[int]
    takes_teacher = False

    def load(self, dtype: torch.dtype, *, announce: bool = False) -> PreTrainedModel:
        model, architecture = super().load(dtype), self.settings.architecture
        if not isinstance(model, architecture):
            if announce:
                logger.info(f"{self.spec.name} gets a new predictor, which starts as the mean of the sentences so far.")
            encoder = model
            config = architecture.config_class(text_config=copy.deepcopy(encoder.config), dropout=self.settings.dropout)
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                model = architecture(config).to(dtype)
            model.encoder, model.config.text_config = encoder, encoder.config
        model.encoder.requires_grad_(self.train_encoder)
        return model.eval()

    def tokens(self, sentences: Sequence[str]) -> tuple[list[Sentence], bool]:
        """Each sentence's tokens, and whether any was cut."""
        (before, after), tokenizer = self.spec.wrapping, self.spec.tokenizer_for(*sentences)
        bare = []
        for some in batched(sentences, 1000):
            texts = [clipped({"text": each}, self.window)["text"] for each in some]
            bare += tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        room = self.window - len(before) - len(after)
        return [(*before, *ids[:room], *after) for ids in bare], any(len(ids) > room for ids in bare)

    def encode(self, row: Row, *, scoring: bool) -> Encoded[Example]:
        sentences, cut = self.tokens(split_sentences(text_field(row, "text")))
        if len(sentences) < FEWEST:
            return Encoded([], dropped=f"fewer than {FEWEST} sentences")
        fresh = len(sentences) - self.overlap
        parts = math.ceil(fresh / (PASSAGE - self.overlap))
        examples = []
        for part in range(parts):
            passage = sentences[fresh * part // parts : fresh * (part + 1) // parts + self.overlap]
            last = len(passage) - 1 - self.spare
            labels = [at + 1 if self.first <= at < last else UNSCORED for at in range(len(passage))]
            ids, lengths = _flattened(passage)
            examples.append(Example.of(ids, labels, lengths=lengths))
        return Encoded(examples, cut)

    def show(self, example: Example) -> str:
        sentences = enumerate(map(self.spec.spell, _sentences_of(example)))
        return "\n".join(f"⟦{text}⟧" if at in example.labels else text for at, text in sentences)

    def _prediction(self, output: str, note: str, is_cut: bool) -> Prediction:
        return Prediction(output, note=note).flagged(f"a sentence was cut to {self.window} tokens" if is_cut else "")

    def usage(self, made_up_row: Callable[[Row], Row]) -> Usage:
        return Usage("sentence-similarity", _USAGE)


def _flattened(sentences: Sequence[Sentence]) -> tuple[list[int], list[int]]:
    return [token for sentence in sentences for token in sentence], [len(each) for each in sentences]


def _sentences_of(example: Example) -> list[Sentence]:
    return unflatten(torch.tensor([example.input_ids]), torch.tensor([example.features["lengths"]]))[0]


class _CoherenceRater(_PassageTask):
    first, overlap, spare = 0, 2, 1

    def predict(self, engine: Engine, rows: Sequence[Row], options: GenerationOptions) -> list[list[Prediction]]:
        """The mean over sentences of how much better each fits its place than the text's sentences on average."""
        options.refuse_search("A coherence model", samples=False)
        model = engine.in_torch().model
        vectors_of, results = SentenceVectors(model), []
        for row in rows:
            sentences = split_sentences(text_field(row, "text"))
            if len(sentences) < 2:
                results.append([Prediction("", "refused", "the text has fewer than 2 sentences")])
                continue
            tokens, is_cut = self.tokens(sentences)
            (vectors,) = vectors_of([tokens]).to(model.dtype)
            windows = vectors[:-1].unfold(0, min(PASSAGE, len(vectors) - 1), 1).mT
            predicted = model.predictor(windows)
            predicted = torch.cat([predicted[0], predicted[1:, -1]])
            fits = (predicted * (vectors[1:] - vectors.mean(0))).sum(1) - model.penalties(vectors[None])[0].diagonal(1)
            at = int(fits.argmin())
            weakest = f'weakest transition, {float(fits[at]):.3f}: "{sentences[at]}" → "{sentences[at + 1]}"'
            results.append([self._prediction(f"{float(fits.mean()):.4f}", weakest, is_cut)])
        return results

    def sample_input(self, row: Row) -> Row:
        return {"text": " ".join(split_sentences(row["text"])[:FEWEST])}


class _SentenceRanker(_PassageTask):
    settings: NextSentence

    first, overlap, spare = NextSentenceConfig.context - 1, NextSentenceConfig.context, 0

    def sampler(self, examples: Iterable[Example]) -> Draw:
        passages = [_sentences_of(example) for example in examples]
        pool = sorted({sentence for passage in passages for sentence in passage})
        if any(len(set(passage)) == len(pool) for passage in passages):
            raise UserError(
                "There are no sentences to draw wrong candidates from: the training and the scored rows each need two "
                "different passages. Add data, or raise data.eval_size."
            )

        def draw(example: Example, rng: random.Random) -> Example:
            own = set(_sentences_of(example))
            drawn = rng.sample(pool, min(len(pool), self.settings.candidates - 1 + len(own)))
            negatives = [sentence for sentence in drawn if sentence not in own][: self.settings.candidates - 1]
            ids, lengths = _flattened(negatives)
            features = {**example.features, "negative_ids": ids, "negative_lengths": lengths}
            return Example.of(example.input_ids, example.labels, **features)

        return draw

    def predict(self, engine: Engine, rows: Sequence[Row], options: GenerationOptions) -> list[list[Prediction]]:
        """The input is "text | candidate | candidate". The first sample is the best candidate, and so on."""
        options.refuse_search("A next-sentence model")
        model = engine.in_torch().model
        vectors_of, results = SentenceVectors(model), []
        for row in rows:
            text, *offered = (part.strip() for part in (row.get("source") or text_field(row, "text")).split(" | "))
            context, offered = split_sentences(text)[-model.config.context :], [each for each in offered if each]
            if not context or len(offered) < options.samples:
                reason = f'it takes a text and {options.samples} or more candidates: "text | candidate | candidate"'
                results.append(refused(reason, options))
                continue
            tokens, is_cut = self.tokens(context + offered)
            (vectors,) = vectors_of([tokens]).to(model.dtype)
            predicted = model.predictor(vectors[None, : len(context)])[0, -1]
            best = (self.settings.scale * vectors[len(context) :] @ predicted).softmax(0).topk(options.samples)
            ranked = zip(best.values.tolist(), best.indices.tolist(), strict=True)
            results.append([self._prediction(offered[at], f"probability {share:.3f}", is_cut) for share, at in ranked])
        return results

    def sample_input(self, row: Row) -> Row:
        sentences = split_sentences(row["text"])
        return {"text": " | ".join([" ".join(sentences[:2]), *sorted({sentences[2], *sentences[-2:]})])}
