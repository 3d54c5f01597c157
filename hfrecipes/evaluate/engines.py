"""Scores any engine on the held-out rows, by what it answers. Losses need more than other engines give."""

import operator
import random
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from hfrecipes.compute.batch import UNSCORED
from hfrecipes.compute.encoders import text_logits
from hfrecipes.evaluate.scores import batch_size, written_metric
from hfrecipes.generate.batches import predict_batch
from hfrecipes.generate.engine import Engine, NeedsTorchModel
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.metrics.classification import class_metrics, correlations
from hfrecipes.metrics.stats import MetricStats
from hfrecipes.tasks.base import GenerativeLoader
from hfrecipes.tasks.dataset import Examples
from hfrecipes.tasks.evaluator import Evaluator
from hfrecipes.tasks.objective import OwnPredict, objective_of
from hfrecipes.terminal import progress_bar

Given = TypeVar("Given")
Answer = TypeVar("Answer")

PLACES = 200
"""At how many places of the held-out text a language model is asked for the next token."""
_CONTEXT = 64


@dataclass(frozen=True)
class EngineScore:
    metrics: dict[str, float]
    """The first is the one to judge by."""
    answers: Sequence[str | float]
    seconds: float
    method: str
    tally: MetricStats | None = None
    tolerance: float = 0.0
    """Within which two numbers count as the same answer."""

    def agreement(self, other: "EngineScore") -> float:
        pairs = zip(self.answers, other.answers, strict=True)
        same = [a == b if isinstance(a, str) or isinstance(b, str) else abs(a - b) <= self.tolerance for a, b in pairs]
        return sum(same) / len(same)


def score_export(
    export: Engine, title: str, model: Engine, examples: Examples, *, beams: bool
) -> tuple[EngineScore, EngineScore]:
    """The export's score and the model's, found in the same way. Without `beams`, both decode greedily."""
    predictor, metric = examples.task.predictor, _output_metric(examples)
    if metric:
        # A user's own `predict` may need a torch model.
        with suppress(NeedsTorchModel):
            found = _by_outputs(export, examples, metric, title, beams)
            return found, _by_outputs(model, examples, metric, "model/", beams)
    score = _way_without_predict(examples)
    found = score(export, examples, title)
    if isinstance(predictor, OwnPredict):
        unused = f"{type(predictor.objective).__name__}.predict"
        found = replace(found, method=f"{found.method}, by the export's logits and without {unused}")
    return found, score(model, examples, "model/")


def _output_metric(examples: Examples) -> Evaluator | None:
    """Other engines give no loss, so a primary metric that comes with the loss gives way to the usual one."""
    evaluator = examples.task.evaluator
    if written_metric(examples):
        return evaluator
    evaluator = replace(evaluator, primary=None)
    if evaluator.wanted and evaluator.primary_metric(evaluator.cases(examples.mapped_rows())):
        return evaluator
    if "rouge_l" in evaluator.countable() and examples.spec.is_encoder_decoder:
        return replace(evaluator, wanted=["rouge_l"])
    return None


def _way_without_predict(examples: Examples) -> Callable[[Engine, Examples, str], EngineScore]:
    if examples.task.predictor.gives_vectors:
        return _by_vectors
    if "Classification" in examples.task.loader.auto_class.__name__:
        return _by_labels if isinstance(examples[0].label, int | float) else _by_decisions
    return _by_targets if examples.spec.is_encoder_decoder else _by_next_tokens


def _timed(
    answer: Callable[[Sequence[Given]], Sequence[Answer]], given: Sequence[Given], size: int, label: str
) -> tuple[list[Answer], float]:
    answer(given[:1])  # Loading and probing are not timed.
    answers, start = list[Answer](), time.perf_counter()
    with progress_bar(label, len(given)) as bar:
        for first in range(0, len(given), size):
            answers += answer(given[first : first + size])
            bar.update(len(answers) - bar.n)
    return answers, time.perf_counter() - start


def _by_labels(engine: Engine, examples: Examples, label: str) -> EngineScore:
    def answer(numbers: Sequence[int]) -> list[list[float]]:
        batch = examples.batch(numbers, torch.device("cpu"))
        return list(text_logits(engine.class_logits, batch, examples.spec.config).tolist())

    found, seconds = _timed(answer, range(len(examples)), batch_size(examples), label)
    logits, labels = np.array(found), np.array([examples[at].label for at in range(len(examples))])
    method = f"{len(labels):,} held-out rows"
    if logits.shape[1] == 1:
        numbers = logits[:, 0]
        metrics = {"spearman": 0.0} | correlations(numbers, labels) | {"loss": float(np.mean((numbers - labels) ** 2))}
        return EngineScore(metrics, numbers.tolist(), seconds, method, tolerance=float(np.ptp(labels)) / 100)
    predicted = logits.argmax(1)
    tally = MetricStats.of_means("accuracy", (predicted == labels).tolist(), [1.0] * len(labels), examples.documents())
    metrics = {"accuracy": tally.value} | class_metrics(predicted, labels, logits.shape[1])
    return EngineScore(metrics, predicted.tolist(), seconds, method, tally)


def _by_decisions(engine: Engine, examples: Examples, label: str) -> EngineScore:
    """For a class at each token, or a yes or no to each of several labels."""

    def answer(numbers: Sequence[int]) -> list[tuple[Tensor, Tensor]]:
        batch = examples.batch(numbers, torch.device("cpu"))
        logits, labels = text_logits(engine.class_logits, batch, examples.spec.config), batch["labels"]
        decisions = (logits > 0).long() if logits.shape == labels.shape else logits.argmax(-1)
        return [
            (own[scored], true[scored]) for own, true, scored in zip(decisions, labels, labels != UNSCORED, strict=True)
        ]

    pairs, seconds = _timed(answer, range(len(examples)), batch_size(examples), label)
    right = [float((own == true).sum()) for own, true in pairs]
    tally = MetricStats.of_means("accuracy", right, [len(true) for _, true in pairs], examples.documents())
    answers = [str(own.tolist()) for own, _ in pairs]
    return EngineScore({"accuracy": tally.value}, answers, seconds, f"{len(pairs):,} held-out examples", tally)


def _by_vectors(engine: Engine, examples: Examples, label: str) -> EngineScore:
    """An embedding model has no logits, so it searches as the bundled objective does."""
    task = objective_of(examples.recipe).build_task(examples.spec)
    return _by_outputs(engine, examples.under(examples.recipe, task), task.evaluator, label, False)


def _by_targets(engine: Engine, examples: Examples, label: str) -> EngineScore:
    """The share of the targets' tokens that greedy decoding puts in their places."""
    config = _greedy(engine, examples.stats.longest_label)
    sources, targets = zip(*((examples[at].input_ids, examples[at].labels) for at in range(len(examples))), strict=True)
    written, seconds = _timed(lambda prompts: engine.generate(prompts, config), sources, batch_size(examples), label)
    right = [sum(map(operator.eq, own, target)) for own, target in zip(written, targets, strict=True)]
    tally = MetricStats.of_means("accuracy", right, [len(target) for target in targets], examples.documents())
    method = f"the tokens of {len(targets):,} held-out targets, decoded greedily"
    return EngineScore({"accuracy": tally.value}, [str(ids) for ids in written], seconds, method, tally)


def _greedy(engine: Engine, tokens: int) -> GenerationConfig:
    ends = engine.generation_config.eos_token_id
    return GenerationConfig(max_new_tokens=tokens, do_sample=False, num_beams=1, eos_token_id=ends)


def _by_outputs(engine: Engine, examples: Examples, metric: Evaluator, label: str, beams: bool) -> EngineScore:
    options, method = GenerationOptions(), ""
    if isinstance(examples.task.loader, GenerativeLoader):
        own = engine.generation_config
        width = (own.num_beams or 1) if beams and not own.do_sample else 1
        plain = {} if beams else {"no_repeat_ngram_size": 0}
        options = GenerationOptions(temperature=0, beams=width, free=True, config=plain)
        search = f"with {width} beams" if width > 1 else "greedily"
        method = f", decoded {search}"
        if metric.method.get("constrained"):
            method += " and with the constraint off"
    cases, predictor = metric.cases(examples.mapped_rows()), examples.task.predictor
    written, seconds = _timed(
        lambda rows: [each[0] for each in predict_batch(predictor, engine, rows, options)],
        [case.row for case in cases],
        batch_size(examples),
        label,
    )
    outputs = [each.output for each in written]
    tally, figures = metric.primary_stats(examples.mapped_rows(), outputs), metric.output_metrics(cases, outputs)
    method = f"{len(cases):,} held-out inputs{method}"
    first = {tally.metric: tally.value} if tally else {}
    return EngineScore(first | figures, outputs, seconds, method, tally)


def _by_next_tokens(engine: Engine, examples: Examples, label: str) -> EngineScore:
    rng, documents, start = random.Random(examples.seed), examples.documents(), examples.spec.wrapping[0]
    numbers = sorted(rng.choices(range(len(examples)), k=PLACES))
    contexts, truths = [], []
    for number in numbers:
        sequence = examples[number].sequences[0]
        at = rng.choice([at for at, token in enumerate(sequence.labels or ()) if at and token != UNSCORED])
        ids = sequence.input_ids
        contexts.append(ids[:at] if at <= _CONTEXT else start + ids[at - _CONTEXT : at])
        truths.append(ids[at])
    config = _greedy(engine, 1)
    found, seconds = _timed(
        lambda prompts: [ids[0] if ids else UNSCORED for ids in engine.generate(prompts, config)],
        contexts,
        batch_size(examples),
        label,
    )
    right = [float(one == other) for one, other in zip(found, truths, strict=True)]
    tally = MetricStats.of_means("accuracy", right, [1.0] * PLACES, [documents[number] for number in numbers])
    method = f"the next token at {PLACES} places of the held-out text, after up to {_CONTEXT} tokens"
    return EngineScore({"accuracy": tally.value}, found, seconds, method, tally)
