"""Prefer the better of two replies, by direct preference optimisation (Rafailov and others, NeurIPS 2023)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from jinja2 import TemplateError
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from hfrecipes.compute.batch import UNSCORED, Batch, take_rows
from hfrecipes.compute.packing import plan_passes
from hfrecipes.compute.shapes import causal_shape
from hfrecipes.compute.tokens import TokenModel
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.losses.base import Loss, Sums, divide, safe_exp, sum_by_example
from hfrecipes.modeling.conversation import chat_format
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.tasks.base import Task
from hfrecipes.tasks.chat.metrics import Messages
from hfrecipes.tasks.chat.task import Chat, Replier, reply_warnings, shorter_histories
from hfrecipes.tasks.encoding import Encoded, Example, TokenSequence, text_field
from hfrecipes.tasks.evaluator import Evaluator


class PreferenceLoss(Loss):
    """A batch is (pairs, 2, tokens): the chosen reply and the rejected one, each after the prompt.

    Its `reference` has the two replies' log-probabilities under the starting model. Only that model itself is
    scored without one.
    """

    def __init__(self, tokens: TokenModel, beta: float) -> None:
        self.tokens, self.beta = tokens, beta

    def count(self, batch: Batch) -> Tensor:
        return (batch["labels"] != UNSCORED).flatten(1).any(1).sum()

    def passes(self, batch: Batch, token_budget: int) -> list[list[int]]:
        return plan_passes(batch["attention_mask"].sum((1, 2)).tolist(), token_budget, None)

    def remarks(self) -> list[str]:
        return self.tokens.remarks()

    def sums(self, batch: Batch, label_smoothing: float = 0.0) -> Sums:
        """`label_smoothing` is the share of pairs taken to be the wrong way round."""
        if self.tokens.model.training and "reference" not in batch:
            raise UserError("Prefer trains against the starting model's `reference`. Use `hfrecipes run prefer`.")
        replies = {name: batch[name].flatten(0, 1) for name in ("input_ids", "attention_mask", "labels")}
        logprobs = torch.zeros(len(replies["labels"]), device=replies["labels"].device)
        # Some models cannot share a forward pass. The two replies still go into one backward pass.
        for rows in self.tokens.passes(replies, replies["labels"].numel()):
            found = self.tokens.token_logprobs(take_rows(replies, rows))
            logprobs = logprobs.index_add(0, found.row.new_tensor(rows)[found.row], found.logprobs)
        logprobs, lengths = logprobs.view(-1, 2), (batch["labels"] != UNSCORED).sum(2)
        rewards = self.beta * (logprobs - batch.get("reference", logprobs.detach()))
        margin = rewards[:, 0] - rewards[:, 1]
        loss = -(1 - label_smoothing) * functional.logsigmoid(margin) - label_smoothing * functional.logsigmoid(-margin)
        metrics = {
            "loss": loss,
            "reward_accuracy": _wins(margin),
            "reward_margin": margin,
            "chosen_nll": -logprobs[:, 0],
            "chosen_tokens": lengths[:, 0],
        }
        if not self.tokens.model.training:
            metrics["baseline_reward_accuracy"] = _wins(lengths[:, 0] - lengths[:, 1])
        real = lengths.any(1)  # A pair with no label is a repeat that fills a batch.
        sums = sum_by_example({name: each[real] for name, each in metrics.items()}, real.nonzero()[:, 0], len(real))
        return Sums(loss[real].sum(), sums, {"reference": logprobs})

    def metrics(self, totals: Mapping[str, float], details: Mapping[str, Tensor]) -> dict[str, float]:
        """`perplexity` is that of the chosen replies, which this loss is free to make worse."""
        means = divide(totals)
        if means:
            means["perplexity"] = safe_exp(means.pop("chosen_nll") / means.pop("chosen_tokens"))
        return means


def _wins(difference: Tensor) -> Tensor:
    """A tie is half a win, so the starting model is at 50%."""
    return (difference.sign() + 1) / 2


@dataclass(frozen=True, kw_only=True)
class Prefer(Chat):
    """Reads the fields `prompt`, `chosen` and `rejected`, each as text or as turns."""

    beta: float = 0.1
    """The higher it is, the closer the model stays to the one that it started from."""

    known_metrics = ()
    least_reply_tokens = 512  # It does not learn to write the training replies, so its own stay as long as its base's.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.beta <= 0:
            raise UserError(f"objective.beta must be above 0, not {self.beta}.")

    def corpus_text(self, row: Row) -> str:
        return _turns(row, "chosen")[-1]["content"]

    def build_loss(self, model: PreTrainedModel, *, sharded: bool = False) -> Loss:
        return PreferenceLoss(TokenModel(model, causal_shape(model), sharded=sharded), self.beta)

    def build_task(self, spec: ModelSpec) -> Task:
        method = {"beta": self.beta, "unit": "pairs", "baseline": "always preferring the longer reply"}
        names = ("reward_accuracy", "loss", "reward_margin", "perplexity")
        return _Preferences(self, spec, Evaluator(names=names, method=method))


class _Preferences(Replier):
    needs_reference = True
    takes_teacher = False
    has_dropout = False  # It would set the model apart from its reference before it has learned anything.

    def encode(self, row: Row, *, scoring: bool) -> Encoded[Example]:
        """Both replies follow the same prompt, which loses its oldest exchanges before a reply is cut."""
        chosen, rejected = _conversation(row, "chosen"), _conversation(row, "rejected")
        if chosen[-1]["role"] != "assistant" or rejected[-1]["role"] != "assistant":
            return Encoded([], dropped="chosen or rejected does not end with the assistant's turn")
        if not chosen[-1].get("weight", 1):
            return Encoded([], dropped="chosen is marked with the weight 0")
        if chosen[:-1] != rejected[:-1]:
            return Encoded([], dropped="chosen and rejected differ before their last turn")
        try:
            for history in shorter_histories(chosen[:-1]):
                pair = [chat_format(self.spec).exchange(history, turns[-1]) for turns in (chosen, rejected)]
                prompt, room = pair[0].prompt, self.window - len(pair[0].prompt)
                if fits := all(len(each.reply) <= room for each in pair):
                    break
        except TemplateError as error:
            return Encoded([], dropped=f"the model's chat template refuses it ({error})")
        if pair[0].reply == pair[1].reply:
            return Encoded([], dropped="the two replies are the same")
        replies = [each.reply[: max(room, 0)] for each in pair]
        if replies[0] == replies[1]:
            return Encoded([], True, "the window ends before the replies differ (raise objective.max_length)")
        sequences = tuple(TokenSequence(prompt + reply, [UNSCORED] * len(prompt) + reply) for reply in replies)
        warnings = [] if scoring else reply_warnings(self.spec, chosen[-1], pair[0])
        return Encoded([Example(sequences)], not fits or len(history) < len(chosen) - 1, warnings=warnings)

    def show(self, example: Example) -> str:
        chosen, rejected = example.sequences
        reply = [label for label in rejected.labels or () if label != UNSCORED]
        return f"{super().show(replace(example, sequences=(chosen,)))}\nand not ⟦{self.spec.spell(reply)}⟧"

    def turns(self, row: Row) -> Messages:
        return _conversation(row, "chosen")[:-1] if row.get("chosen") else _turns(row, "prompt")

    def sample_input(self, row: Row) -> Row:
        return {"prompt": self.turns(row)}


def _turns(row: Row, name: str) -> Messages:
    """A mapper may return text."""
    if isinstance(turns := row.get(name), list) and turns:
        return turns
    return [{"role": "user" if name == "prompt" else "assistant", "content": text_field(row, name)}]


def _conversation(row: Row, name: str) -> Messages:
    """The prompt and a reply. Many data sets repeat the prompt at the start of each reply's turns."""
    prompt, turns = _turns(row, "prompt"), _turns(row, name)
    if turns[0]["role"] == "assistant":
        return prompt + turns
    system = prompt[:1] if prompt[0]["role"] == "system" and turns[0]["role"] != "system" else []
    asked = prompt[-1]["content"].strip()
    return system + turns if any(turn["content"].strip() == asked for turn in turns[:-1]) else prompt + turns
