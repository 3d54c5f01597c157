"""Scores an export and the run's model in the same way, by what they answer. An export gives too little for a loss."""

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

from hfrecipes.compute.batch import UNSCORED
from hfrecipes.compute.encoders import text_logits
from hfrecipes.evaluate.scores import batch_size, in_batches, output_metric, predict_all
from hfrecipes.export.base import ExportEngine
from hfrecipes.generate.engine import Engine, NeedsTorchModel, greedy_config
from hfrecipes.metrics.classification import class_metrics, correlations
from hfrecipes.metrics.stats import MetricStats
from hfrecipes.tasks.dataset import Examples
from hfrecipes.tasks.evaluator import outputs_of
from hfrecipes.tasks.objective import objective_of

Answer = TypeVar("Answer")

PLACES = 200
"""At how many places of the held-out text a language model is asked for the next token."""
_CONTEXT = 64


@dataclass(frozen=True)
class EngineScore:
    metrics: dict[str, float]
    """The first is the one to judge by."""
    answers: Sequence[object]
    seconds: float
    method: str
    stats: MetricStats | None = None
    tolerance: float = 0.0
    """Within which two numbers count as the same answer."""

    def agreement(self, other: "EngineScore") -> float:
        if self.tolerance:
            return float(np.isclose(np.array(self.answers), np.array(other.answers), 0, self.tolerance).mean())
        return sum(map(operator.eq, self.answers, other.answers)) / len(self.answers)


def score_export(export: ExportEngine, model: Engine, examples: Examples) -> tuple[EngineScore, EngineScore]:
    """By the outputs' primary metric. Without one, or where `predict` needs torch, by what the export itself gives."""
    objective, task = objective_of(examples.recipe), examples.task
    if not output_metric(examples):  # A primary metric that comes with the loss gives way to the usual one.
        examples = examples.under(examples.recipe, replace(task, evaluator=replace(task.evaluator, primary=None)))
    if output_metric(examples):
        with suppress(NeedsTorchModel):
            return _by_outputs(export, examples, export.has_beams), _by_outputs(model, examples, export.has_beams)
    score = {"tokens": _by_tokens, "logits": _by_logits, "hidden_states": _by_bundled_predict}[export.gives]
    exported = score(export, examples)
    if objective.overrides("predict"):
        unused = f"{type(objective).__name__}.predict"
        exported = replace(exported, method=f"{exported.method}, by the export's logits and without {unused}")
    return exported, score(model, examples)


def _by_outputs(engine: Engine, examples: Examples, beams: bool) -> EngineScore:
    """Without `beams`, it decodes greedily."""
    evaluator, options, method = examples.task.evaluator, {}, ""
    if examples.task.prompter:
        config = engine.generation_config
        width = (config.num_beams or 1) if beams and not config.do_sample else 1
        plain = {} if beams else {"no_repeat_ngram_size": 0}
        options = {"temperature": 0, "beams": width, "free": True, "config": plain}
        method = f", decoded with {width} beams" if width > 1 else ", decoded greedily"
        if evaluator.method.get("constrained"):
            method += " and with the constraint off"
    cases = evaluator.cases(examples.mapped_rows())
    predict_all(engine, examples, [cases[0].row], "", **options)  # Loading and probing are not timed.
    start = time.perf_counter()
    predictions = evaluator.answer(cases, lambda rows: predict_all(engine, examples, rows, engine.title, **options))
    seconds = time.perf_counter() - start
    metrics, stats = evaluator.score_outputs(cases, outputs_of(predictions), evaluator.primary_metric(cases))
    first = {stats.metric: stats.value} if stats else {}
    answers = [each.output for each in predictions]
    return EngineScore(first | metrics, answers, seconds, f"{len(cases):,} held-out inputs{method}", stats)


def _by_bundled_predict(engine: Engine, examples: Examples) -> EngineScore:
    """Hidden states are no answers until a task has read them."""
    task = objective_of(examples.recipe).build_task(examples.spec)
    return _by_outputs(engine, examples.under(examples.recipe, task), beams=False)


def _timed(
    engine: Engine, examples: Examples, count: int, answer: Callable[[range], Sequence[Answer]]
) -> tuple[list[Answer], float]:
    answer(range(1))
    start = time.perf_counter()
    batches = in_batches(examples, engine.title, count, batch_size(examples), answer)
    return [each for batch in batches for each in batch], time.perf_counter() - start


def _by_accuracy(
    answers: Sequence[list[int]], truths: Sequence[list[int]], documents: list[int], seconds: float, method: str
) -> EngineScore:
    right = [sum(map(operator.eq, answer, truth)) for answer, truth in zip(answers, truths, strict=True)]
    stats = MetricStats.of_means("accuracy", right, [len(truth) for truth in truths], documents)
    return EngineScore({"accuracy": stats.value}, answers, seconds, method, stats)


def _by_logits(engine: Engine, examples: Examples) -> EngineScore:
    """For a number, a class, a class at each token, or a yes or no to each of several labels."""
    config, is_single = examples.spec.config, isinstance(examples[0].label, int | float)
    is_regression = is_single and config.num_labels == 1

    def answer(numbers: range) -> list[tuple[list[int], list[int]]]:
        batch = examples.batch(numbers, torch.device("cpu"))
        logits, labels = text_logits(engine.class_logits, batch, config), batch["labels"].reshape(len(numbers), -1)
        if is_regression:
            return list(zip(logits.tolist(), labels.tolist(), strict=True))
        decisions: Tensor = logits > 0 if logits.shape == labels.shape else logits.argmax(-1).reshape(labels.shape)
        rows = zip(decisions, labels, labels != UNSCORED, strict=True)
        return [(said[scored].tolist(), true[scored].tolist()) for said, true, scored in rows]

    pairs, seconds = _timed(engine, examples, len(examples), answer)
    answers, truths = zip(*pairs, strict=True)
    if not is_single:
        return _by_accuracy(answers, truths, examples.documents(), seconds, f"{len(pairs):,} held-out examples")
    said, true, method = np.ravel(answers), np.ravel(truths), f"{len(pairs):,} held-out rows"
    if is_regression:
        metrics = {"spearman": 0.0} | correlations(said, true) | {"loss": float(np.mean((said - true) ** 2))}
        return EngineScore(metrics, answers, seconds, method, tolerance=float(np.ptp(true)) / 100)
    score = _by_accuracy(answers, truths, examples.documents(), seconds, method)
    return replace(score, metrics=score.metrics | class_metrics(said, true, config.num_labels))


def _by_tokens(engine: Engine, examples: Examples) -> EngineScore:
    """The share of the targets' tokens that greedy decoding puts in their places."""
    if examples.spec.is_encoder_decoder:
        cases = [(at, example.input_ids, example.labels) for at, example in enumerate(examples)]
        method = f"the tokens of {len(cases):,} held-out targets, decoded greedily"
    else:
        rng = random.Random(examples.seed)
        cases = [(at, *_next_token(examples, at, rng)) for at in sorted(rng.choices(range(len(examples)), k=PLACES))]
        method = f"the next token at {PLACES} places of the held-out text, after up to {_CONTEXT} tokens"
    numbers, prompts, targets = zip(*cases, strict=True)
    config, documents = greedy_config(engine, max(map(len, targets))), examples.documents()
    answers, seconds = _timed(
        engine, examples, len(cases), lambda batch: engine.generate([prompts[at] for at in batch], config)
    )
    return _by_accuracy(answers, targets, [documents[at] for at in numbers], seconds, method)


def _next_token(examples: Examples, number: int, rng: random.Random) -> tuple[list[int], list[int]]:
    """One of an example's scored tokens, after its context."""
    sequence = examples[number].sequences[0]
    at = rng.choice([at for at, token in enumerate(sequence.labels or ()) if at and token != UNSCORED])
    ids = sequence.input_ids
    return ids[:at] if at <= _CONTEXT else examples.spec.wrapping[0] + ids[at - _CONTEXT : at], [ids[at]]
