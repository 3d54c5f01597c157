"""Estimates the time that judging takes, from a model's speed on a few examples."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from transformers import PreTrainedModel

from hfrecipes.data.spec import Row
from hfrecipes.evaluate.baselines import SHOTS
from hfrecipes.evaluate.forgetting import GENERAL_TOKENS
from hfrecipes.evaluate.scores import Measurement, batch_size, measure, output_metric
from hfrecipes.generate.batches import predict_batch
from hfrecipes.generate.engine import TorchEngine
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.generate.predictor import Prediction
from hfrecipes.tasks.dataset import Examples

SCORED_TOKENS = 1000
WRITTEN_TOKENS = 4


@dataclass(frozen=True)
class JudgingCost:
    """In seconds."""

    a_token: float
    """Of one pass."""
    of_rows: float
    """All that follows the number of scored rows, for the base, the baselines and the tuned model."""
    fixed: float
    measured: Measurement
    sample: Prediction


def passes_after_tuning(scored: Examples, validation: Examples | None = None) -> float:
    """In units of the base model's score. A confidence is calibrated first, on any validation rows too."""
    if scored.task.evaluator.has_labels:
        return 3
    if not scored.task.gives_confidence:
        return 1
    return 2 + (validation.stats.tokens / scored.stats.tokens if validation and validation is not scored else 0)


def judging_cost(model: PreTrainedModel, scored: Examples, validation: Examples | None = None) -> JudgingCost:
    task, evaluator, lengths = scored.task, scored.task.evaluator, scored.stats.lengths
    few = next((count for count in range(1, len(scored)) if sum(lengths[:count]) >= SCORED_TOKENS), len(scored))
    measure(model, scored, "", only=few)  # The first pass also reads the weights, and runs the probes.
    began = time.perf_counter()
    measured = measure(model, scored, "", only=few)
    a_token = (time.perf_counter() - began) / sum(lengths[:few])
    scores = 1 + passes_after_tuning(scored, validation)
    cases = [case.row for case in evaluator.cases(scored.mapped_rows())] if evaluator.needs_outputs else []
    rows = cases[: batch_size(scored)] or [task.sample_input(next(scored.mapped_rows()))]
    engine = TorchEngine(model, scored.spec)

    def write(rows: Sequence[Row], **options: Any) -> tuple[float, Prediction]:
        began = time.perf_counter()
        batch = predict_batch(task, engine, rows, GenerationOptions(seed=0, **options))
        return time.perf_counter() - began, batch[0][0]

    passes = scores * a_token * scored.stats.tokens
    if not model.can_generate():
        seconds, sample = write(rows)
        return JudgingCost(a_token, passes + scores * seconds * len(cases) / len(rows), 0, measured, sample)
    write(rows[:2], max_new_tokens=2, free=True)  # Nor is the first decoding timed.
    ends, head = list[float](), model.get_output_embeddings() or model
    with head.register_forward_hook(lambda *_: ends.append(time.perf_counter())):
        seconds, sample = write(rows, max_new_tokens=1 + WRITTEN_TOKENS, free=True)
    a_step = min((after - before for before, after in pairwise(ends[-1 - WRITTEN_TOKENS :])), default=0)
    prompting = max(seconds - WRITTEN_TOKENS * a_step, 0)
    general = 0 if scored.spec.has_own_vocabulary else 2 * GENERAL_TOKENS * a_token
    if not cases:
        samples = 2 * (3 * prompting + a_step * engine.generation_config.max_new_tokens)
        return JudgingCost(a_token, passes, general + samples, measured, sample)
    a_batch = prompting + a_step * scored.stats.longest_label
    if evaluator.has_free:  # It is written under the constraint too.
        constraint = getattr(scored.recipe.objective, "constraint", None)
        a_batch *= 1 + (constraint.search_cost if constraint else 1)
    few_shot = a_batch + SHOTS * prompting if output_metric(scored) else 0
    return JudgingCost(a_token, passes + (2 * a_batch + few_shot) * len(cases) / len(rows), general, measured, sample)
