"""Give queries and passages vectors that are close where the passage answers the query."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from sklearn.preprocessing import normalize
from transformers import AutoModel, PreTrainedModel

from hfrecipes.data.clipping import clipped
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.generate.engine import Engine
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.generate.predictor import Prediction, Predictor, Usage
from hfrecipes.limits import MAX_INPUT_CHARACTERS
from hfrecipes.losses.base import Loss
from hfrecipes.losses.contrast import ContrastLoss, pooled
from hfrecipes.modeling.embedding import Embedding, read_embedding
from hfrecipes.modeling.kinds import unfitting
from hfrecipes.modeling.loading import without_dropout
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.recipe.spec import Recipe
from hfrecipes.tasks.classifier_defaults import is_english
from hfrecipes.tasks.encoder import Encoder, text_field
from hfrecipes.tasks.example import Encoded, Example, TokenSequence, collate
from hfrecipes.tasks.objective import BundledObjective, Suggestion
from hfrecipes.tasks.retrieval import RetrievalEvaluator, negatives_of
from hfrecipes.tasks.task import Loader, Task
from hfrecipes.tasks.windows import SENTENCE_TOKENS, TOO_LONG_TO_READ, sentence_pieces

_SEQUENCES_AT_ONCE = 256
_USAGE = """\
from sentence_transformers import SentenceTransformer

model = SentenceTransformer(name)
passages = model.encode_document(["Parcels arrive within three days.", "The shop opens at nine."])
print(model.similarity(model.encode_query("When will it come?"), passages))
"""


@dataclass(frozen=True, kw_only=True)
class Embed(BundledObjective):
    """Reads the fields `query` and `passage`, and `negatives` if it is there."""

    scale: float = 20.0
    """What cosines are multiplied by in the loss."""
    query_prompt: str | None = None
    passage_prompt: str | None = None
    """What goes before each text. By default, what the model's own files say."""
    side: Literal["query", "passage"] = "query"
    """What the inputs of `generate` and `serve` are."""
    multilingual_encoder: str | None = None
    """A model to start from where the texts are not English."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.own_metrics:
            raise UserError("Embed gives vectors, and no text for a metric or a checker of your own. Leave it out.")
        if not self.scale > 0:
            raise UserError(f"objective.scale must be above 0, not {self.scale}.")

    def corpus_text(self, row: Row) -> str:
        return f"{text_field(row, 'query')}\n{text_field(row, 'passage')}"

    def suggest(self, recipe: Recipe, rows: Iterable[Row], named: ModelSpec | None) -> Suggestion | None:
        if named or not self.multilingual_encoder or is_english(rows, "passage"):
            return None
        return Suggestion({"model.name": self.multilingual_encoder}, "The passages are not English sentences")

    def model_class(self, spec: ModelSpec) -> Any:
        if spec.is_encoder_decoder or spec.config.model_type in ("reformer", "songnet", "coherence", "next_sentence"):
            raise unfitting(spec, "needs an encoder", "sentence-transformers/all-MiniLM-L6-v2")
        return AutoModel

    def build_loss(self, model: PreTrainedModel, *, sharded: bool = False) -> Loss:
        if sharded:
            raise UserError("This recipe runs the model outside its wrapper, so fsdp and deepspeed do not suit it.")
        if not (embedding := getattr(model, "embedding_settings", None)):
            raise UserError("Embed trains a model that its own recipe has loaded. Use `hfrecipes run embed`.")
        return ContrastLoss(model, embedding, self.scale)

    def build_task(self, spec: ModelSpec) -> Task:
        own = read_embedding(spec)
        window = self.window(spec) if self.max_length else min(self.window(spec), own.max_length or 512)
        prompts = {"query_prompt": self.query_prompt, "passage_prompt": self.passage_prompt}
        given: dict[str, Any] = {name: prompt for name, prompt in prompts.items() if prompt is not None}
        embedding = replace(own, max_length=window, **given)
        encoder, method = _PairEncoder(spec, window, embedding), {"unit": "queries", "pooling": "+".join(own.modes)}
        return Task(
            _EmbedderLoader(spec, self.model_class(spec), embedding),
            encoder,
            self.build_loss,
            _Embedder(encoder, self.side),
            RetrievalEvaluator(names=("loss", "accuracy"), method=method),
            takes_teacher=False,
        )


@dataclass(frozen=True)
class _EmbedderLoader(Loader):
    embedding: Embedding

    def load(self, dtype: torch.dtype, *, announce: bool = False) -> PreTrainedModel:
        model = without_dropout(super().load(dtype, announce=False))
        model.embedding_settings = self.embedding
        if getattr(model, "pooler", None) is not None:
            model.pooler.requires_grad_(False)  # Nothing reads it.
        if (tokenizer := self.spec.tokenizer).pad_token is None:
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(self.spec.pad_id)
        return model

    def write_beside(self, folder: Path) -> None:
        self.embedding.write(folder, self.spec.config.get_text_config().hidden_size)


@dataclass(frozen=True)
class _PairEncoder(Encoder):
    embedding: Embedding

    def sequences(self, text: str, side: str, number: int = 0) -> list[TokenSequence]:
        """Of a text that fits the window, or else of each of its sentences. `number` tells an example's texts apart."""
        prompt = self.embedding.query_prompt if side == "query" else self.embedding.passage_prompt
        ids = self._tokens(prompt + text)
        if len(ids) <= self.window:
            return [self._sequence(ids, prompt, number)]
        room = self.window - len(self._tokens(prompt))
        if room < 1:
            raise UserError(f"The prompt {prompt!r} fills the window. Raise objective.max_length.")
        pieces = sentence_pieces(text, min(SENTENCE_TOKENS, room), room, lambda part: len(self.spec.tokenize(part)))
        return [self._sequence(self._tokens(prompt + piece), prompt, number) for piece in pieces]

    def _tokens(self, text: str) -> list[int]:
        before, after = self.spec.wrapping
        return before + self.spec.tokenize(text.lower() if self.embedding.lower_case else text) + after

    def _sequence(self, ids: list[int], prompt: str, number: int) -> TokenSequence:
        before, after = self.spec.wrapping
        if len(ids) > self.window:
            ids = ids[: self.window - len(after)] + after
        ids = ids or [self.spec.pad_id]
        skipped = len(before + self.spec.tokenize(prompt)) if prompt and not self.embedding.include_prompt else 0
        counted = [int(at >= min(skipped, len(ids) - 1)) for at in range(len(ids))]
        return TokenSequence(ids, None, {"pooled": counted, "text": [number] * len(ids)})

    def encode(self, row: Row, *, scoring: bool) -> Encoded[Example]:
        texts = [text_field(row, "query"), text_field(row, "passage"), *negatives_of(row)]
        sequences, cut = [], False
        for number, text in enumerate(texts):
            if self.spec.cuts_texts:
                prompt = self.embedding.passage_prompt if number else self.embedding.query_prompt
                ids = self._tokens(prompt + clipped({"text": text}, self.window)["text"])
                sequences.append(self._sequence(ids, prompt, number))
                cut |= len(ids) > self.window
            elif len(text) > MAX_INPUT_CHARACTERS:
                return Encoded([], dropped=TOO_LONG_TO_READ)
            else:
                sequences += self.sequences(text, "passage" if number else "query", number)
        return Encoded([Example(tuple(sequences), 0)], cut)

    def describe(self, rows: Iterable[Row]) -> list[str]:
        own = self.embedding
        prompts = f"Before a query: {own.query_prompt!r}. Before a passage: {own.passage_prompt!r}."
        return [f"Pooling: {'+'.join(own.modes)}. {prompts}"]

    def show(self, example: Example) -> str:
        texts = itertools.groupby(example.sequences, lambda sequence: sequence.features["text"][0])
        query, passage, *negatives = (" ".join(self.spec.spell(each.input_ids) for each in own) for _, own in texts)
        return "\nand not ".join([f"{query} → ⟦{passage}⟧", *negatives])


@dataclass(frozen=True)
class _Embedder(Predictor):
    encoder: _PairEncoder
    side: str

    reads_windows = True
    gives_vectors = True

    def _vectors(self, engine: Engine, texts: Sequence[list[TokenSequence]]) -> np.ndarray:
        embedding, sequences, parts = self.encoder.embedding, list(itertools.chain(*texts)), []
        for first in range(0, len(sequences), _SEQUENCES_AT_ONCE):
            examples = [Example((each,)) for each in sequences[first : first + _SEQUENCES_AT_ONCE]]
            batch = collate(examples, self.encoder.spec.pad_id)
            parts.append(pooled(embedding, batch, engine.token_states(batch)).cpu())
        pieces = torch.cat(parts).split([len(text) for text in texts])
        return torch.stack([embedding.join(each) for each in pieces]).numpy()

    def predict(self, engine: Engine, rows: Sequence[Row], options: GenerationOptions) -> Iterator[list[Prediction]]:
        options.refuse_search("An embedding model", samples=False)
        sides = ["query" if "_search" in row else row.get("_side", self.side) for row in rows]
        texts = [self.encoder.sequences(text_field(row, "query"), side) for row, side in zip(rows, sides, strict=True)]
        for row, vector in zip(rows, self._vectors(engine, texts), strict=True):
            if not (search := row.get("_search")):
                yield [Prediction(json.dumps([float(f"{each:.8g}") for each in vector.tolist()]))]
                continue
            if (corpus := search.corpus).vectors is None:
                passages = [self.encoder.sequences(each, "passage") for each in corpus.passages]
                corpus.vectors = normalize(np.nan_to_num(self._vectors(engine, passages)))
            yield [Prediction(search.output(corpus.vectors @ vector))]

    def usage(self, made_up_row: Callable[[Row], Row]) -> Usage:
        return Usage("sentence-similarity", _USAGE, library="sentence-transformers")
