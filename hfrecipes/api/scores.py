"""Scores a loaded model on examples: the sums, the metrics of what it writes, and samples."""

import itertools
import logging
import math
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Subset

from hfrecipes.data.overlap import content_fingerprint
from hfrecipes.data.spec import Row
from hfrecipes.generation.batches import describe_input, predict_in_batches
from hfrecipes.metrics.paired import ExampleScores
from hfrecipes.models.hardware import world_size
from hfrecipes.objectives.base import Evaluation, Prediction
from hfrecipes.objectives.options import GenerationOptions
from hfrecipes.training import ranks
from hfrecipes.training.arguments import build_arguments, resolve_training
from hfrecipes.training.callbacks import progress_bar
from hfrecipes.training.examples import Examples
from hfrecipes.training.gathering import Measured
from hfrecipes.training.pruning import sparsity
from hfrecipes.training.runner import build_trainer

logger = logging.getLogger("hfrecipes")

SAMPLES = 6

_TOKENS_A_BATCH = 4096

SCORING_SETTINGS = ("per_device_eval_batch_size", "label_smoothing_factor", "seed", "use_cpu", "disable_tqdm")


@dataclass(frozen=True)
class Score:
    metrics: dict[str, float]
    method: dict[str, Any]
    """The window, the precision and whatever else the figures depend on."""
    sums: dict[str, list[float]]
    """Each example's summed figures, and under `count` what they were summed over."""
    details: dict[str, list[float]]
    """A classifier's `label` and `predicted` for each example."""
    outputs: list[str]
    """All that the model wrote, for its metrics or as samples."""
    samples: list[dict[str, Any]]
    cut_off: int = 0
    """How many of the outputs reached their limit without an end token."""


def _scoring_settings(model: Any, examples: Examples) -> dict[str, Any]:
    given = {name: value for name, value in examples.recipe.training.items() if name in SCORING_SETTINGS}
    return resolve_training(given | {"bf16": False}, model.device)


def measure(model: Any, examples: Examples, label: str, *, only: int | None = None) -> Measured:
    """What the Trainer's evaluation gives, on all examples or on the first few. Without a label, there is no bar."""
    training = _scoring_settings(model, examples)
    hidden = bool(training.get("disable_tqdm")) or not label
    with tempfile.TemporaryDirectory() as scratch:
        # Long windows go a few at a time, so that the progress bar moves.
        size = min(training["per_device_eval_batch_size"], max(1, _TOKENS_A_BATCH // examples.tally.longest))
        arguments = build_arguments(training | {"per_device_eval_batch_size": size}, Path(scratch))
        with build_trainer(model, arguments, None, examples, label, hidden=hidden) as trainer:
            return trainer.measure(examples if only is None else Subset(examples, range(only)))


def score(model: Any, examples: Examples, label: str, *, samples: bool = False) -> Score:
    recipe, spec, training = examples.recipe, examples.spec, _scoring_settings(model, examples)
    measured, hidden = measure(model, examples, label), bool(training.get("disable_tqdm"))
    totals = {name: float(values.sum()) for name, values in measured.sums.items()}
    metrics = measured.metrics | ({"sparsity": sparsity(model)} if recipe.pruning else {})

    written: list[tuple[Row, Prediction]] = []

    def predict(rows: Sequence[Row], free: bool) -> list[Prediction]:
        size = training["per_device_eval_batch_size"]
        options = GenerationOptions(seed=examples.seed, batch_size=size, free=free)
        mine: dict[int, list[Prediction]] = {}
        with progress_bar(f"{label}, writing", len(rows), hidden=hidden) as bar:
            for first in range(0, len(rows), size)[ranks.rank() :: world_size()]:  # The ranks take batches in turn.
                (batch,) = predict_in_batches(recipe.objective, model, spec, rows[first : first + size], options, first)
                mine[first] = [samples[0] for samples in batch]
                bar.update(min(len(batch) * world_size(), len(rows) - bar.n))
        batches = {first: batch for each in ranks.from_all(mine) for first, batch in each.items()}
        predictions = [each for first in sorted(batches) for each in batches[first]]
        if refused := [each.note for each in predictions if each.status == "refused"]:
            logger.warning(
                f"{len(refused)} of {len(rows)} inputs were refused and score as empty: {refused[0].rstrip('.')}."
            )
        if not free:
            written.extend(zip(rows, predictions, strict=True))
        return predictions

    if math.isfinite(metrics["loss"]):
        metrics |= recipe.objective.measure(Evaluation(examples.mapped_rows, totals, predict))
    method = recipe.objective.method(spec) | {
        "precision": {"torch.float32": "fp32", "torch.bfloat16": "bf16"}[str(model.dtype)],
        "rows": len(examples.tally.kept),
        "scored": int(totals["count"]),
    }
    if samples and not written:
        inputs = map(recipe.objective.sample_input, itertools.islice(examples.mapped_rows(), 100))
        different: dict[str, Row] = {}
        for row in inputs:
            different.setdefault(describe_input(row, recipe.data), row)
        predict(list(different.values())[:3], False)
    shown = [
        {"input": describe_input(row, recipe.data), **asdict(each), "marks": recipe.objective.marks(each.output, row)}
        for row, each in written[:SAMPLES]
    ]
    sums, details = (
        {name: values.tolist() for name, values in each.items()}
        for each in (measured.sums, measured.details if "mcc" in metrics else {})
    )
    cut_off = sum(each.status == "cut_off" for _, each in written)
    return Score(metrics, method, sums, details, [each.output for _, each in written], shown, cut_off)


def example_scores(examples: Examples, found: Score) -> ExampleScores:
    """Bits per byte where the recipe has it, since that compares across tokenizers, and else the verdict's metric."""
    objective, spec, rows = examples.recipe.objective, examples.spec, examples.row_numbers()
    metric = objective.watched(spec)[0]
    sums, counts = found.sums[metric], found.sums["count"]
    if "bits_per_byte" in found.metrics:
        metric, sums = "bits_per_byte", [nll / math.log(2) for nll in found.sums["nll"]]
        whole = dict(
            zip(examples.tally.kept, (len(row["text"].encode()) for row in examples.mapped_rows()), strict=True)
        )
        spelled = [
            len(spec.spell(objective.predicted_tokens(examples[at], spec)).encode()) or 1 for at in range(len(rows))
        ]
        in_row = np.bincount(rows, spelled)
        counts = [size * whole[row] / float(in_row[row]) for size, row in zip(spelled, rows, strict=True)]
    return ExampleScores(metric, content_fingerprint(examples.table), rows, examples.documents(), sums, counts)
