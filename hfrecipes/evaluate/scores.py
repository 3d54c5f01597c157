"""Scores a loaded model on examples: the sums, the metrics of what it writes, and samples."""

import bisect
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from hfrecipes import ranks
from hfrecipes.compute.batch import Batch, take_rows
from hfrecipes.compute.gpu import without_cudnn_attention
from hfrecipes.data.overlap import content_fingerprint
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.evaluate.bootstrap import ExampleScores
from hfrecipes.generate.batches import describe_input, predict_batch
from hfrecipes.generate.engine import Engine, TorchEngine
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.generate.predictor import Prediction
from hfrecipes.losses.base import Loss, Sums, in_batch_order
from hfrecipes.metrics.stats import MetricStats
from hfrecipes.metrics.terms import describe
from hfrecipes.modeling.memory import token_budget
from hfrecipes.modeling.parts import sparsity
from hfrecipes.modeling.scratch import MASK
from hfrecipes.runs.writing import Json
from hfrecipes.tasks.base import Task
from hfrecipes.tasks.dataset import Examples
from hfrecipes.tasks.evaluator import outputs_of
from hfrecipes.terminal import progress_bar

T = TypeVar("T")

_TOKENS_A_BATCH = 4096

SCORING_SETTINGS = ("per_device_eval_batch_size", "label_smoothing_factor", "seed", "use_cpu", "disable_tqdm")
DEFAULT_BATCH_SIZE = 32

logger = logging.getLogger("hfrecipes")

SAMPLES = 6
_REFERENCE_CHARACTERS = 600
_KEPT_DETAILS = ("label", "predicted", "confidence", "reference")

ScoredOn = Literal["held_out", "eval_data", "test_data", "cross_validation", "teacher"]
"""With `teacher` no row is scored, and the validation rows hold its answers."""


@dataclass(frozen=True)
class Measurement:
    metrics: dict[str, float]
    sums: dict[str, Tensor]
    """Each example's sums, in the dataset's order."""
    details: dict[str, Tensor]

    @classmethod
    def of(cls, batches: Sequence[Sums], loss: Loss) -> "Measurement":
        if not batches:
            return cls({}, {}, {})
        sums = {name: torch.cat([each.examples[name] for each in batches]) for name in batches[0].examples}
        padded = {name: torch.cat([each.details[name].flatten() for each in batches]) for name in batches[0].details}
        details = {name: values[~values.isnan()] for name, values in padded.items()}
        return cls(loss.metrics({name: float(values.sum()) for name, values in sums.items()}, details), sums, details)


def batch_size(examples: Examples) -> int:
    return int(examples.recipe.training.get("per_device_eval_batch_size", DEFAULT_BATCH_SIZE))


def in_batches(examples: Examples, label: str, count: int, size: int, run: Callable[[range], T]) -> list[T]:
    """What `run` gives for each batch of numbers, which the processes share. With no label there is no progress bar."""
    with progress_bar(label, count, hidden=bool(examples.recipe.training.get("disable_tqdm")) or not label) as bar:

        def one_batch(first: int) -> T:
            result = run(range(first, min(first + size, count)))
            bar.update(min(size * ranks.world_size(), count - bar.n))
            return result

        return ranks.in_turns(range(0, count, size), one_batch)


@without_cudnn_attention()
def measure(model: PreTrainedModel, examples: Examples, label: str, *, only: int | None = None) -> Measurement:
    """Of all examples, or of the first few."""
    smoothing = examples.recipe.training.get("label_smoothing_factor", 0.0)
    loss, budget = examples.task.loss(model.eval()), token_budget(model, model.device)
    size = batch_size(examples)
    if not loss.compares_examples:
        # Long windows go a few at a time, so that the progress bar moves.
        size = min(size, max(1, _TOKENS_A_BATCH // examples.stats.longest))

    def sums(numbers: range) -> Sums:
        return _sums(loss, examples.batch(numbers, model.device), budget, smoothing)

    return Measurement.of(in_batches(examples, label, only or len(examples), size, sums), loss)


def with_reference(model: PreTrainedModel, examples: Examples) -> Examples:
    """The examples, with what their loss has to know of the model that a run starts from."""
    values = measure(model, examples, "Reference").details["reference"]
    if len(values) % len(examples) or not values.isfinite().all():
        raise UserError(f"{examples.spec.name} gives some of the texts no finite probability. Choose another --model.")
    return examples.with_reference(values.numpy())


@torch.no_grad()
def _sums(loss: Loss, batch: Batch, budget: int, smoothing: float) -> Sums:
    while True:
        passes = loss.passes(batch, budget)
        try:
            return in_batch_order(passes, [loss.sums(take_rows(batch, rows), smoothing) for rows in passes])
        except torch.OutOfMemoryError:
            if budget == 1 or len(passes) == len(batch["labels"]):
                raise
            budget //= 2


@dataclass(frozen=True)
class Score:
    """The base model's is stored, as `base.json`."""

    metrics: dict[str, float]
    method: Json
    """The window, the precision and whatever else the metrics depend on."""
    sums: dict[str, list[float]]
    """Each example's summed metrics, and under `count` what they were summed over."""
    details: dict[str, list[float]]
    """A classifier's `label`, `predicted` and `confidence` for each example, or the loss's `reference`."""
    outputs: list[str]
    """All that the model wrote, for its metrics or as samples."""
    samples: list[Json]
    cut_off: int = 0
    """How many of the outputs reached their limit without an end token."""
    tallies: dict[str, Json] = field(default_factory=dict)
    """`own` where the verdict is on the outputs, the same for each baseline that writes, and `general`."""
    errors: Json | None = None
    """The report's section on its mistakes."""

    def stats(self, kind: str = "own") -> MetricStats | None:
        return MetricStats(**self.tallies[kind]) if kind in self.tallies else None


NO_SCORE = Score({}, {}, {}, {}, [], [])
"""Where no row has a label."""


def score(
    model: PreTrainedModel, examples: Examples, label: str, *, samples: bool = False, known: Measurement | None = None
) -> Score:
    """`known` stands in for the pass that takes the loss."""
    measured, pruning = known or measure(model, examples, label), examples.recipe.pruning
    if pruning and not pruning.speedup:
        measured.metrics["sparsity"] = sparsity(model)

    def predict(rows: Sequence[Row], free: bool) -> list[Prediction]:
        return predict_all(TorchEngine(model, examples.spec), examples, rows, f"{label}, outputs", free=free)

    precision = "bf16" if model.dtype == torch.bfloat16 else "fp32"
    return score_from(measured, predict, examples, samples=samples, precision=precision)


def score_from(
    measured: Measurement,
    predict: Callable[[Sequence[Row], bool], list[Prediction]],
    examples: Examples,
    *,
    samples: bool = False,
    precision: str = "fp32",
) -> Score:
    """`predict` answers each row once, with the constraint off if its second argument is true."""
    task, data, evaluator = examples.task, examples.recipe.data, examples.task.evaluator
    totals = {name: float(values.sum()) for name, values in measured.sums.items()}
    metrics, is_finite = dict(measured.metrics), math.isfinite(measured.metrics["loss"])
    cases, rows, predictions, references, tallies, errors = [], [], [], [], {}, None
    if is_finite and evaluator.needs_outputs:
        cases = evaluator.cases(examples.mapped_rows())
        rows, predictions = [case.row for case in cases], evaluator.answer(cases, lambda rows: predict(rows, False))
        references = [case.for_metrics.get("target") for case in cases]
        of_outputs, stats = evaluator.score_outputs(cases, outputs_of(predictions), evaluator.primary_metric(cases))
        metrics |= of_outputs
        if evaluator.has_free:
            free = [each.free for each in predictions if each.free]
            free = free if len(free) == len(rows) else predict(rows, True)
            metrics |= evaluator.score_outputs(cases, outputs_of(free), prefix="free_").metrics
        trivial = evaluator.trivial_scores(cases)
        metrics |= trivial.metrics
        tallies = {kind: asdict(each) for kind, each in (("own", stats), ("baseline", trivial.stats)) if each}
        if stats and samples:
            errors = evaluator.errors(cases, outputs_of(predictions))
    elif samples:
        different: dict[str, Row] = {}
        for row in itertools.islice(examples.mapped_rows(), 100):
            different.setdefault(describe_input(task.sample_input(row), data), row)
        chosen = list(different.items())[:3]
        rows = [task.sample_input(row) for _, row in chosen]
        predictions, references = predict(rows, False), [_reference(task, row, given) for given, row in chosen]
    if is_finite:
        metrics |= evaluator.other_metrics(examples.mapped_rows(), totals)

    def shown(at: int) -> Json:
        compared = evaluator.compared(cases[at], *outputs_of([predictions[at]])) if cases else {}
        return _sample(describe_input(rows[at], data), predictions[at], references[at]) | compared

    counts = {"rows": len(examples.stats.kept), "scored": int(totals["count"])}
    return Score(
        metrics,
        method={"window": task.window, **evaluator.method, "precision": precision, **counts},
        sums={name: values.tolist() for name, values in measured.sums.items()},
        details={name: values.tolist() for name, values in measured.details.items() if name in _KEPT_DETAILS},
        outputs=[each.output for each in predictions],
        samples=list(map(shown, range(min(SAMPLES, len(rows))))),
        cut_off=sum(each.status == "cut_off" for each in predictions),
        tallies=tallies,
        errors=asdict(errors) | {"mistakes": list(map(shown, errors.mistakes))} if errors else None,
    )


def _sample(given: str, prediction: Prediction, reference: str | None) -> Json:
    said = {name: value for name, value in asdict(prediction).items() if name not in ("value", "free")}
    return {"input": given, **said} | ({} if reference is None else {"reference": reference})


def _reference(task: Task, row: Row, given: str) -> str | None:
    """A row's right answer. That of a plain text is what stands where the input has a blank, or stops."""
    if references := [each for case in task.evaluator.cases([row]) for each in case.references]:
        return references[-1]
    if (answer := row.get("label" if task.evaluator.has_labels else "chosen")) is not None:
        return str(answer[-1]["content"] if isinstance(answer, list) else answer)
    if task.writes_text:
        return str(row.get("text", "")).lstrip().removeprefix(given)[:_REFERENCE_CHARACTERS]
    before, blank, after = given.partition(MASK)
    context, *candidates = before.split(" | ")
    rest = " ".join(str(row.get("text", "")).split()).removeprefix(context)
    if blank:
        return rest.partition(after or " ")[0]
    return next((each for each in candidates if rest.lstrip().startswith(each)), None)


def with_baseline(base: Score, kind: str, other: Score, task: Task) -> Score:
    """The base's score, with another model's on the same examples as the baseline `kind`."""
    summed = task.evaluator.summed_metric
    return replace(
        base,
        metrics=base.metrics
        | {f"{kind}_{name}": other.metrics[name] for name in other.metrics if not name.startswith("baseline")},
        sums=base.sums | {f"{kind}_{summed}": other.sums[summed]},
        tallies=base.tallies | ({kind: other.tallies["own"]} if other.tallies else {}),
    )


def output_metric(examples: Examples) -> str | None:
    """The verdict's metric, where that is one of what the model writes."""
    evaluator = examples.task.evaluator
    return evaluator.primary_metric(evaluator.cases(examples.mapped_rows())) if evaluator.needs_outputs else None


def output_score(model: PreTrainedModel, examples: Examples) -> dict[str, float]:
    """The primary metric of the outputs, for a model in training."""
    evaluator, engine = examples.task.evaluator, TorchEngine(model, examples.spec)
    cases = evaluator.cases(examples.mapped_rows())
    predictions = evaluator.answer(cases, lambda rows: predict_all(engine, examples, rows, "Validation, outputs"))
    metrics, name = evaluator.score_outputs(cases, outputs_of(predictions)).metrics, evaluator.primary_metric(cases)
    return {name: metrics[name]} if name else {}


def predict_all(engine: Engine, examples: Examples, rows: Sequence[Row], label: str, **given: Any) -> list[Prediction]:
    """One for each mapped row. `given` are `GenerationOptions`."""
    options = GenerationOptions(seed=examples.seed, batch_size=batch_size(examples), **given)

    def predict(numbers: range) -> list[list[Prediction]]:
        return predict_batch(examples.task, engine, [rows[at] for at in numbers], options, numbers.start)

    batches = in_batches(examples, label, len(rows), options.batch_size, predict)
    predictions = [samples[0] for batch in batches for samples in batch]
    if notes := [each.note for each in predictions if each.status == "refused"]:
        logger.warning(f"{len(notes)} of {len(rows)} inputs were refused and score as empty: {notes[0].rstrip('.')}.")
    return predictions


def example_scores(examples: Examples, found: Score) -> ExampleScores:
    """Bits per byte where the recipe has it, since that compares across tokenizers, and else a mean over examples."""
    spec, rows = examples.spec, examples.row_numbers()
    first = examples.task.evaluator.names[0]
    metric = describe(first).ranked_as or first
    sums, counts = found.sums[metric], found.sums["count"]
    if "bits_per_byte" in found.metrics and not examples.task.evaluator.primary:
        metric, sums = "bits_per_byte", [nll / math.log(2) for nll in found.sums["nll"]]
        whole = dict(
            zip(examples.stats.kept, (len(row["text"].encode()) for row in examples.mapped_rows()), strict=True)
        )
        spelled = [len(spec.spell(examples.predicted_tokens(at)).encode()) or 1 for at in range(len(rows))]
        in_row = np.bincount(rows, spelled)
        counts = [size * whole[row] / float(in_row[row]) for size, row in zip(spelled, rows, strict=True)]
    fingerprint = content_fingerprint(examples.table)
    return ExampleScores(metric, fingerprint, rows, examples.documents(), sums, counts, found.tallies.get("own"))


@dataclass(frozen=True)
class Splits:
    train: Examples
    validation: Examples
    """Evaluated during training. It picks the best checkpoint only where it is not `scored` as well."""
    scored: Examples
    """Compares the tuned model with its base."""
    scored_on: ScoredOn
    mixed: int = 0
    """How many of the training table's last rows come from `data.mix`."""
    sampled: Sequence[int] | None = None
    """In cross-validation, the rows of the training table that `validation` has."""

    @property
    def own_count(self) -> int:
        return bisect.bisect_left(self.train.stats.kept, len(self.train.table.rows) - self.mixed)

    def own_rows(self) -> Iterator[Row]:
        """The mapped training rows, less those that were mixed in."""
        return itertools.islice(self.train.mapped_rows(), self.own_count)
