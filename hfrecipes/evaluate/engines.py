"""Scores any engine on the held-out rows, by what it answers. Losses need more than other engines give."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from transformers import GenerationConfig

from hfrecipes.compute.batch import UNSCORED
from hfrecipes.evaluate.loop import batch_size
from hfrecipes.evaluate.scores import written_metric
from hfrecipes.generate.batches import predict_batch
from hfrecipes.generate.engine import Engine
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.metrics.statistics import class_metrics, correlations
from hfrecipes.metrics.tally import Tally
from hfrecipes.progress import progress_bar
from hfrecipes.tasks.dataset import Examples
from hfrecipes.tasks.outputs import OutputMetric
from hfrecipes.tasks.task import GenerativeLoader
from hfrecipes.tasks.writing import WritingMetric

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
    tally: Tally | None = None
    tolerance: float = 0.0
    """Within which two numbers count as the same answer."""

    def agreement(self, other: "EngineScore") -> float:
        pairs = zip(self.answers, other.answers, strict=True)
        same = [a == b if isinstance(a, str) or isinstance(b, str) else abs(a - b) <= self.tolerance for a, b in pairs]
        return sum(same) / len(same)


def score_engine(engine: Engine, examples: Examples, label: str, *, beams: bool) -> EngineScore:
    """Without `beams`, it decodes greedily whatever the recipe says."""
    metric = examples.task.metric
    if metric.has_labels:
        return _by_labels(engine, examples, label)
    if isinstance(metric, OutputMetric) and written_metric(examples):
        return _by_outputs(engine, examples, metric, label, beams)
    if isinstance(metric, WritingMetric) and examples.spec.is_encoder_decoder:
        return _by_outputs(engine, examples, replace(metric, wanted=["rouge_l"]), label, beams)
    return _by_next_tokens(engine, examples, label)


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
        return list(engine.class_logits(examples.batch(numbers, torch.device("cpu"))).tolist())

    found, seconds = _timed(answer, range(len(examples)), batch_size(examples), label)
    logits, labels = np.array(found), np.array([examples[at].label for at in range(len(examples))])
    method = f"{len(labels):,} held-out rows"
    if not examples.task.metric.has_classes:
        numbers = logits[:, 0]
        metrics = {"spearman": 0.0} | correlations(numbers, labels) | {"loss": float(np.mean((numbers - labels) ** 2))}
        return EngineScore(metrics, numbers.tolist(), seconds, method, tolerance=float(np.ptp(labels)) / 100)
    predicted = logits.argmax(1)
    tally = Tally.of_means("accuracy", (predicted == labels).tolist(), [1.0] * len(labels), examples.documents())
    metrics = {"accuracy": tally.value} | class_metrics(predicted, labels, logits.shape[1])
    return EngineScore(metrics, predicted.tolist(), seconds, method, tally)


def _by_outputs(engine: Engine, examples: Examples, metric: OutputMetric, label: str, beams: bool) -> EngineScore:
    options, method = GenerationOptions(), ""
    if isinstance(examples.task.loader, GenerativeLoader):
        own = engine.generation_config
        width = (own.num_beams or 1) if beams and not own.do_sample else 1
        plain = {} if beams else {"no_repeat_ngram_size": 0}
        options = GenerationOptions(temperature=0, beams=width, free=metric.has_free, config=plain)
        search = f"with {width} beams" if width > 1 else "greedily"
        method = f", decoded {search}{' and with the constraint off' * metric.has_free}"
    cases, predictor = metric.cases(examples.mapped_rows()), examples.task.predictor
    written, seconds = _timed(
        lambda rows: [each[0] for each in predict_batch(predictor, engine, rows, options)],
        [case.row for case in cases],
        batch_size(examples),
        label,
    )
    outputs = [each.output for each in written]
    tally, figures = metric.tally(examples.mapped_rows(), outputs), metric.figures(cases, outputs)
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
    ends = engine.generation_config.eos_token_id
    config = GenerationConfig(max_new_tokens=1, do_sample=False, num_beams=1, eos_token_id=ends)
    found, seconds = _timed(
        lambda prompts: [ids[0] if ids else UNSCORED for ids in engine.generate(prompts, config)],
        contexts,
        batch_size(examples),
        label,
    )
    right = [float(one == other) for one, other in zip(found, truths, strict=True)]
    tally = Tally.of_means("accuracy", right, [1.0] * PLACES, [documents[number] for number in numbers])
    method = f"the next token at {PLACES} places of the held-out text, after up to {_CONTEXT} tokens"
    return EngineScore({"accuracy": tally.value}, found, seconds, method, tally)
