"""Runs BERT and its kin on packed rows, while a classifier's head sees the padded batch that it expects."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from hfrecipes.compute.batch import Batch, right_padded_lengths, take_rows
from hfrecipes.compute.packing import Layout, plan_passes
from hfrecipes.compute.probes import found_once, logits_agree, probe_batch
from hfrecipes.compute.shapes import Batching, Rows, Shape
from hfrecipes.compute.tokens import is_prompt_tuned
from hfrecipes.modeling.compat import without_autocast
from hfrecipes.modeling.loading import bare_model
from hfrecipes.modeling.pooling import piece_weights, pool_logits

_FOR_THE_LOSS = {"labels", "reference"}
_ALONG_TOKENS = frozenset({"input_ids", "attention_mask", "token_type_ids"})
_OUTPUT_OPTIONS = frozenset({"return_dict", "output_hidden_states"})
LEARNED_TOKENS = 1024
"""The most tokens of a long text's pieces that a step learns from, so that memory does not follow its length."""
_LEAST_WEIGHT = 0.01
_TOKENS_A_PASS = 4096

RunModel = Callable[[Batch], Tensor]


def body_batching(body: PreTrainedModel) -> Batching:
    return Batching(Shape(body), partial(_each_example, body))


def encoder_passes(body: PreTrainedModel, lengths: list[int], token_budget: int) -> list[list[int]]:
    return body_batching(body).passes([lengths], token_budget)


def _layout(body: PreTrainedModel, batch: Batch) -> Layout | None:
    """How to pack the batch, or None if it stays padded. NEFTune scales its noise by the length of a row."""
    is_noisy = body.training and hasattr(body.get_input_embeddings(), "neftune_noise_alpha")
    lengths = right_padded_lengths(batch.get("attention_mask"))
    if is_noisy or not lengths or "input_ids" not in batch or not batch.keys() <= _ALONG_TOKENS:
        return None
    rows = body_batching(body).rows([lengths])
    return Layout.of(rows, lengths, batch["input_ids"].device) if rows else None


def _unpacked(body: PreTrainedModel, output: Any, layout: Layout, shape: torch.Size) -> Any:
    """The body's output on packed rows, as it would be on the padded batch but for zeros at the padding."""
    states = layout.scatter(output.last_hidden_state, shape)
    pooler = getattr(body, "pooler", None)
    layers = tuple(layout.scatter(layer, shape) for layer in output.get("hidden_states", ())) or None
    return BaseModelOutputWithPoolingAndCrossAttentions(states, None if pooler is None else pooler(states), layers)


def _run_body(body: PreTrainedModel, batch: Batch, layout: Layout | None) -> Any:
    if not layout:
        return without_autocast(body)(batch["input_ids"], attention_mask=batch["attention_mask"])
    output = without_autocast(body)(**Shape(body).packed_inputs(batch, [layout]))
    return _unpacked(body, output, layout, batch["input_ids"].shape)


def _each_example(body: PreTrainedModel, batch: Batch, rows: Rows | None) -> list[Tensor]:
    mask = batch["attention_mask"]
    output = _run_body(body, batch, Layout.of(rows, mask.sum(1).tolist(), mask.device) if rows else None)
    examples = [states[real.bool()] for states, real in zip(output.last_hidden_state, mask, strict=True)]
    if (pooled := output.get("pooler_output")) is None:
        return examples
    return [torch.cat([states, vector[None]]) for states, vector in zip(examples, pooled, strict=True)]


def token_states(model: PreTrainedModel, batch: Batch, token_budget: int) -> Iterator[tuple[list[int], Tensor]]:
    """Rows of a right-padded batch with their last hidden states, a forward pass at a time."""
    body, lengths = bare_model(model), batch["attention_mask"].sum(1).tolist()
    for rows in encoder_passes(body, lengths, token_budget):
        longest = max(lengths[at] for at in rows)
        inputs = {name: batch[name][rows, :longest] for name in ("input_ids", "attention_mask")}
        layout = _layout(body, inputs)
        with body_batching(body).kernels() if layout else nullcontext():
            states = _run_body(body, inputs, layout).last_hidden_state
        yield rows, states


@contextmanager
def packed_body(body: PreTrainedModel, *, first_only: bool = False) -> Iterator[None]:
    """Within the block, a call of `body` computes nothing on padding and returns zeros there.

    `first_only` is for a head that reads only each row's first position.
    """
    kernels = ExitStack()
    packed: list[tuple[Layout, torch.Size]] = []

    def pack(_: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> Any:
        given = {"input_ids": args[0], **kwargs} if args else kwargs
        batch = {name: value for name, value in given.items() if value is not None and name not in _OUTPUT_OPTIONS}
        layout = _layout(body, batch) if len(args) <= 1 else None
        if not layout:
            return None
        packed.append((layout, batch["input_ids"].shape))
        kernels.enter_context(body_batching(body).kernels(layout.position == 0 if first_only else None))
        options = {name: given[name] for name in _OUTPUT_OPTIONS & given.keys()}
        return (), Shape(body).packed_inputs(batch, [layout]) | options

    def unpack(_: nn.Module, args: Any, output: Any) -> Any:
        kernels.close()
        return _unpacked(body, output, *packed.pop()) if packed else output

    with kernels, body.register_forward_pre_hook(pack, with_kwargs=True), body.register_forward_hook(unpack):
        yield


def text_logits(run: RunModel, batch: Batch, config: PreTrainedConfig, token_budget: int = _TOKENS_A_PASS) -> Tensor:
    """(texts, labels). `run` takes plain rows. A batch with a long text is (texts, sequences, tokens)."""
    if batch["input_ids"].ndim == 2:
        return run(batch)
    texts = _sequence_logits(run, batch, token_budget)
    if "weights" not in batch:
        return torch.stack([pool_logits(logits, config) for logits in texts])
    rows = zip(texts, batch["weights"], batch["attention_mask"].any(2), strict=True)
    return torch.stack([(weights[present] * logits).sum(0) for logits, weights, present in rows])


def _sequence_logits(run: RunModel, batch: Batch, token_budget: int) -> tuple[Tensor, ...]:
    """(sequences, labels) for each text. A sequence that several texts have, such as a signature, is run once."""
    present = batch["attention_mask"].any(2)
    inputs = {name: values[present] for name, values in batch.items() if name not in (*_FOR_THE_LOSS, "weights")}
    lengths = inputs["attention_mask"].sum(1).tolist()
    first_rows: dict[bytes, int] = {}
    contents = torch.cat(list(inputs.values()), 1).cpu().numpy()
    sources = [first_rows.setdefault(content.tobytes(), row) for row, content in enumerate(contents)]
    distinct, logits = list(first_rows.values()), dict[int, Tensor]()
    for numbers in plan_passes([lengths[row] for row in distinct], token_budget, token_budget):
        rows = [distinct[at] for at in numbers]
        longest = max(lengths[row] for row in rows)
        logits.update(zip(rows, run({name: values[rows, :longest] for name, values in inputs.items()}), strict=True))
    return torch.stack([logits[row] for row in sources]).split(present.sum(1).tolist())


def _first_positions(batch: Batch) -> Tensor:
    return batch["attention_mask"].cumsum(1) == 1


class Classifier:
    def __init__(self, model: PreTrainedModel, *, sharded: bool = False) -> None:
        self.model = model
        self.body = None if sharded or is_prompt_tuned(model) else bare_model(model).base_model
        self._bare = bare_model(model)

    @property
    def batching(self) -> Batching:
        """Of the whole classifier. Only its body is packed."""
        return Batching(Shape(self._bare), self._each_example, finds_end_by_padding=True)

    @property
    def packs(self) -> bool:
        return self.body is not None and found_once(self._bare, "packed body", self._packed_body_matches)

    def remarks(self) -> list[str]:
        return [] if self.body is None or self.packs else self.batching.remarks()

    def _each_example(self, batch: Batch, rows: Rows | None = None) -> list[Tensor]:
        if rows:
            raise NotImplementedError
        mask = batch["attention_mask"]
        logits = without_autocast(self.model)(input_ids=batch["input_ids"], attention_mask=mask).logits
        return [each if each.ndim == 1 else each[real.bool()] for each, real in zip(logits, mask, strict=True)]

    def _packed_body_matches(self) -> bool:
        """The head must not read the padding, where a packed body leaves zeros."""
        if not (self.batching.pads and body_batching(self.body).packs):
            return False
        batch = probe_batch(self._bare)
        with packed_body(self.body):
            found = torch.cat(self._each_example(batch))
        return logits_agree(found, torch.cat(self._each_example(batch)), self._bare.dtype)

    def _lengths(self, batch: Batch) -> list[int] | None:
        plain = self.body is not None and batch.keys() - _FOR_THE_LOSS <= _ALONG_TOKENS
        return right_padded_lengths(batch.get("attention_mask")) if plain else None

    def _has_pieces(self, batch: Batch) -> bool:
        """A multiple-choice model takes such a batch as it is."""
        is_nested = "input_ids" in batch and batch["input_ids"].ndim == 3
        return is_nested and "SequenceClassification" in type(self._bare).__name__

    @torch.no_grad()
    def with_strongest_pieces(self, batch: Batch) -> Batch:
        """The batch with only the pieces that weigh in each long text's answer, and their `weights`."""
        if self.body is None or not self._has_pieces(batch):  # A sharded model runs only inside its wrapper.
            return batch
        mask, labels = batch["attention_mask"].clone(), batch["labels"]
        kept_weights = torch.ones(*mask.shape[:2], labels[0].numel(), device=mask.device)
        long = mask[:, 1].any(1).nonzero()[:, 0].tolist()
        for row, logits in zip(
            long, _sequence_logits(self.logits, take_rows(batch, long), _TOKENS_A_PASS), strict=True
        ):
            weights = piece_weights(logits, self._bare.config)
            # Of several labels, those matter that the text has, or is given.
            strength = (weights * (labels[row] + logits[1:].sigmoid()) if labels.ndim == 2 else weights).amax(1)
            order = strength.argsort(descending=True, stable=True)
            fits = mask[row, 1 + order].sum(1).cumsum(0) <= LEARNED_TOKENS
            kept = order[: max(1, int((fits & (strength[order] >= _LEAST_WEIGHT * strength.max())).sum()))]
            mask[row] = 0
            mask[row, 1 + kept] = batch["attention_mask"][row, 1 + kept]
            kept_weights[row, 1 + kept] = functional.normalize(weights[kept].clamp(min=1e-9), p=1, dim=0)
        return batch | {"attention_mask": mask, "weights": kept_weights}

    def passes(self, batch: Batch, token_budget: int) -> list[list[int]]:
        if self.body is not None and self._has_pieces(batch):
            sizes = batch["attention_mask"].sum((1, 2)).tolist()
            # With no gradient to keep, memory follows one of `_sequence_logits`' own passes.
            return plan_passes(sizes, token_budget if torch.is_grad_enabled() else sum(sizes), None)
        lengths = self._lengths(batch)
        if not lengths:
            return [list(range(len(batch["labels"])))]
        return (body_batching(self.body) if self.packs else self.batching).passes([lengths], token_budget)

    def logits(self, batch: Batch) -> Tensor:
        if self._has_pieces(batch):
            # The ranks of a sharded model must all make the same number of passes.
            budget = batch["input_ids"].numel() if self.body is None else _TOKENS_A_PASS
            return text_logits(self.logits, batch, self._bare.config, budget)
        inputs = {name: values for name, values in batch.items() if name not in _FOR_THE_LOSS}
        lengths = self._lengths(batch)
        if not lengths:
            return without_autocast(self.model)(**inputs).logits.float()
        if len(lengths) > 1 and not self.batching.pads:
            return torch.cat([self.logits(take_rows(batch, [at])) for at in range(len(lengths))])
        padding = batch["attention_mask"].shape[1] - max(lengths)
        inputs = {name: values[:, : max(lengths)].contiguous() for name, values in inputs.items()}
        first_only = self.packs and self.batching.may_skip_positions(_first_positions)
        with packed_body(self.body, first_only=first_only) if self.packs else nullcontext():
            logits = without_autocast(self.model)(**inputs).logits.float()
        return functional.pad(logits, (0, 0, 0, padding)) if logits.ndim == 3 else logits

    def logits_and_states(self, batch: Batch) -> tuple[Tensor, list[Tensor]]:
        """With each layer's output at the real tokens, as (tokens, width). Pieces give no states."""
        if self._has_pieces(batch):
            return self.logits(batch), []
        inputs = {name: values for name, values in batch.items() if name not in _FOR_THE_LOSS}
        with packed_body(self.body) if self._lengths(batch) and self.packs else nullcontext():
            output = without_autocast(self.model)(**inputs, output_hidden_states=True)
        real = batch["attention_mask"].bool()
        return output.logits.float(), [each[real].float() for each in output.hidden_states[1:]]
