"""Give queries and passages vectors that are close where the passage answers the query."""

import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModel, PreTrainedModel

from hfrecipes import ranks
from hfrecipes.compute.batch import UNSCORED, Batch, take_rows
from hfrecipes.compute.encoders import LEARNED_TOKENS, token_states
from hfrecipes.compute.packing import plan_passes
from hfrecipes.data.clipping import clipped
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.generate.engine import Engine, batched
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.generate.predictor import Prediction, Usage
from hfrecipes.limits import MAX_INPUT_CHARACTERS
from hfrecipes.losses.base import Loss, Sums, sum_by_example
from hfrecipes.modeling.embedding import Embedding, read_embedding
from hfrecipes.modeling.kinds import unfitting
from hfrecipes.modeling.memory import token_budget
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.recipe.spec import Recipe
from hfrecipes.tasks.base import Task
from hfrecipes.tasks.embed.metrics import RetrievalEvaluator, negatives_of
from hfrecipes.tasks.encoding import Encoded, Example, TokenSequence, text_field
from hfrecipes.tasks.objective import Objective, Suggestion, is_english
from hfrecipes.tasks.windows import SENTENCE_TOKENS, TOO_LONG_TO_READ, sentence_pieces

Key = tuple[int, ...]
_KEYED = ("input_ids", "attention_mask", "text", "labels")

_SEQUENCES_AT_ONCE = 256
_BASE_WIDTH, _WIDE_RATE = 768, 3e-5
_USAGE = """\
from sentence_transformers import SentenceTransformer

model = SentenceTransformer(name)
passages = model.encode_document(["Parcels arrive within three days.", "The shop opens at nine."])
print(model.similarity(model.encode_query("When will it come?"), passages))
"""


# Each query picks its passage among all of a step (Henderson et al. 2017). Gradients are cached (Gao et al. 2021).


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

    compares_examples = True

    def __init__(self, model: PreTrainedModel, embedding: Embedding, scale: float) -> None:
        self.model, self.embedding, self.scale = model, embedding, scale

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
        vectors = [each for part in parts for each in functional.normalize(part.vectors, dim=2)]
        keys = [each for part in parts for each in part.keys]
        real = [at for at, texts in enumerate(keys) if texts]
        zeros = sum(part.vectors.sum() * 0 for part in parts) + parts[0].vectors.new_zeros(len(keys))
        if not real:
            return zeros, zeros.detach()
        passages = {key: vectors[at][text] for at in real for text, key in enumerate(keys[at]) if text}
        columns = {key: column for column, key in enumerate(passages)}
        queries = {keys[at][0]: at for at in real}
        numbers = [[at, queries[keys[at][0]], columns[keys[at][1]]] for at in real]
        places, query_numbers, targets = torch.tensor(numbers, device=zeros.device).T
        is_target = functional.one_hot(targets, len(columns))
        answers = is_target.new_zeros(len(keys), len(columns)).index_add(0, query_numbers, is_target)
        barred = (answers[query_numbers] > 0) & (is_target == 0)
        with torch.autocast(zeros.device.type, enabled=False):
            scores = self.scale * torch.stack([vectors[at][0] for at in real]) @ torch.stack([*passages.values()]).T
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


@dataclass(frozen=True, kw_only=True)
class Embed(Objective):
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

    def data_defaults(self, recipe: Recipe, rows: Iterable[Row], named: ModelSpec | None) -> Suggestion | None:
        is_wide = named and named.config.get_text_config().hidden_size > _BASE_WIDTH
        if is_wide and not recipe.lora and recipe.training.get("learning_rate", 0) > _WIDE_RATE:
            return Suggestion({"learning_rate": _WIDE_RATE}, "The model is wide")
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
        method = {"unit": "queries", "pooling": "+".join(own.modes)}
        return _Embedder(self, spec, RetrievalEvaluator(names=("loss", "accuracy"), method=method), embedding)


@dataclass
class _Embedder(Task):
    settings: Embed
    embedding: Embedding

    has_dropout = False
    takes_teacher = False
    reads_windows = True
    gives_vectors = True
    shown_as = "passages"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.window = self.embedding.max_length or self.window

    def load(self, dtype: torch.dtype, *, announce: bool = False) -> PreTrainedModel:
        model = super().load(dtype, announce=False)
        model.embedding_settings = self.embedding
        if getattr(model, "pooler", None) is not None:
            model.pooler.requires_grad_(False)  # Nothing reads it.
        if (tokenizer := self.spec.tokenizer).pad_token is None:
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(self.spec.pad_id)
        return model

    def write_beside(self, folder: Path) -> None:
        self.embedding.write(folder, self.spec.config.get_text_config().hidden_size)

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

    def predict(self, engine: Engine, rows: Sequence[Row], options: GenerationOptions) -> Iterator[list[Prediction]]:
        options.refuse_search("An embedding model", samples=False)
        embedding, vectors = self.embedding, []
        texts = [self.sequences(text_field(row, "query"), row.get("_side", self.settings.side)) for row in rows]
        for sequences in batched(itertools.chain(*texts), _SEQUENCES_AT_ONCE):
            batch = self.collate([Example((sequence,)) for sequence in sequences])
            vectors.append(pooled(embedding, batch, engine.token_states(batch)).cpu())
        for pieces in torch.cat(vectors).split([len(text) for text in texts]):
            yield [Prediction(json.dumps([float(f"{each:.8g}") for each in embedding.join(pieces).tolist()]))]

    def usage(self, made_up_row: Callable[[Row], Row]) -> Usage:
        return Usage("sentence-similarity", _USAGE, library="sentence-transformers")
