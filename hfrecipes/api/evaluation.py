"""Scores models on a run's rows or on others: one, several side by side, or each of a run's checkpoints."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from datasets import Dataset
from transformers import PreTrainedModel

from hfrecipes import ranks
from hfrecipes.api.division import split_source
from hfrecipes.api.request import ResolvedRecipe, check_window
from hfrecipes.api.sheets import check_new_sheet, check_not_input, write_sheet
from hfrecipes.api.sources import TEST_SPLITS, read_source, read_whole, within_eval_limit
from hfrecipes.compute.linear import speed_up_inference
from hfrecipes.data.table import Table
from hfrecipes.errors import UserError
from hfrecipes.evaluate.bootstrap import ExampleScores, paired_verdict
from hfrecipes.evaluate.scores import SCORING_SETTINGS, example_scores, score, with_reference
from hfrecipes.modeling.loading import stored_dtype
from hfrecipes.modeling.lora import merge_adapters
from hfrecipes.modeling.opening import open_model
from hfrecipes.modeling.weights import restore_weights
from hfrecipes.report.page import write_report
from hfrecipes.report.summary import CROSS_VALIDATED
from hfrecipes.runs.checkpoints import Checkpoint
from hfrecipes.runs.folder import RunFolder
from hfrecipes.runs.writing import Json
from hfrecipes.tasks.base import Task, load_for_use
from hfrecipes.tasks.dataset import Examples
from hfrecipes.tasks.objective import open_task
from hfrecipes.train.arguments import check_ranges

logger = logging.getLogger("hfrecipes")

_OF_TRAINING = ("data.mix", "data.mix_share")
_OF_THE_SPLIT = ("data.eval_size", "data.group_by", "data.streaming")
_OF_LOADING = {"use_cpu", "disable_tqdm", "per_device_eval_batch_size", "model.trust_remote_code"}


def examples_to_score(resolved: ResolvedRecipe, data: Any) -> Examples:
    """All of `data`, or the held-out rows."""
    for key in resolved.settings:
        if key not in SCORING_SETTINGS and not key.startswith(("data.", "objective.", "model.")):
            raise UserError(f"{key} is a training setting, and this command does not train. Leave it out.")
        if key == "data.limit" and (data is not None or resolved.folder):
            raise UserError("data.limit counts training rows. To score fewer rows, set data.eval_limit.")
        if key in _OF_TRAINING or (key in _OF_THE_SPLIT and (data is not None or resolved.folder)):
            raise UserError(f"{key} is about a run's training rows, and this command does not train. Leave it out.")
    check_ranges(resolved.recipe.training)
    ranks.join(cpu=resolved.device.type == "cpu")
    if data is None and resolved.folder and has_no_held_out_labels(resolved.folder):
        raise UserError(
            f"{resolved.folder.path} holds no labelled row out, and its report has what could be measured. "
            "Give other rows to score with --data."
        )
    table = _table_to_score(resolved, data)
    task = open_task(resolved.recipe, open_model(resolved.recipe.model))
    check_window(resolved, task.spec)
    examples = Examples(table, resolved.recipe, task, seed=resolved.seed, scoring=True)
    if not (task.needs_reference and resolved.base):
        return examples
    base = open_task(resolved.recipe, resolved.open_base())
    if base.spec.tokenizer.get_vocab() != task.spec.tokenizer.get_vocab():
        raise UserError(
            f"This recipe scores a model against the one that it was tuned from, and {task.spec.name} has another "
            f"vocabulary than {base.spec.name}. Name that one with model.name=NAME."
        )
    return with_reference(load_for_use(base, resolved.device), examples)


def held_out_examples(resolved: ResolvedRecipe) -> Examples:
    """To write for. They lack what a loss may need of the base model."""
    task = open_task(resolved.recipe, open_model(resolved.recipe.model))
    table = _table_to_score(resolved, None)
    if task.evaluator.has_labels and "label" not in table.rows.column_names:  # Only its inputs will be compared.
        stand_ins = [task.spec.config.id2label[0]] * len(table.rows)
        table = dataclasses.replace(table, rows=table.rows.add_column("label", stand_ins))
    return Examples(table, resolved.recipe, task, seed=resolved.seed, scoring=True)


def has_no_held_out_labels(folder: RunFolder) -> bool:
    """It was cross-validated, or scored on a teacher's answers, so `held_out.jsonl` cannot score a model."""
    return bool(folder.read_metrics().get("verdict", {}).get("scored_on") in ("cross_validation", "teacher"))


def _table_to_score(resolved: ResolvedRecipe, data: Any) -> Table:
    if data is not None:
        return read_whole(data, resolved, TEST_SPLITS).table
    if resolved.folder:
        return within_eval_limit(_held_out_table(resolved.folder), resolved)
    source = read_source(None, resolved)
    if source.is_sample:
        logger.info("Scoring the held-out rows of the recipe's sample. Give your own with --data.")
    return split_source(source, resolved)[1]


def _held_out_table(folder: RunFolder) -> Table:
    rows = folder.read_lines(folder.held_out.name)
    if not rows:
        raise UserError(f"{folder.held_out} is missing or empty. Give the rows to score with --data.")
    record = folder.read_record()
    data = record.scored_data or record.data
    name = data.name if record.scored_data else f"{data.name} (held out)"
    return Table(
        rows=Dataset.from_list(rows),
        name=name,
        kind="file",
        read=len(rows),
        dropped={},
        fingerprint=data.fingerprint,
        capped=False,
    )


class _Scored(NamedTuple):
    model: str
    metrics: Json
    scores: ExampleScores


def evaluate(candidates: Sequence[ResolvedRecipe], data: Any = None, output: Path | None = None) -> Json:
    """A model's metrics, and under `scoring` how they were computed. Several are listed under `models`, best first.

    `output` gets each row's score under each model.
    """
    if output:
        check_new_sheet(output)
        check_not_input(output, data, candidates[0])
    elif data is None and len(candidates) == 1 and (stored := _cross_validated(candidates[0])):
        return stored
    models, vocabularies = [], set()
    for resolved in candidates:
        examples = examples_to_score(resolved, data)
        found = score(load_for_use(examples.task, resolved.device), examples, "Scoring")
        metrics = {**found.metrics, "scoring": {"data": examples.table.name, **found.method}}
        models.append(_Scored(examples.spec.name, metrics, example_scores(examples, found)))
        vocabularies.add(hash(frozenset(examples.spec.tokenizer.get_vocab())))
    if len(vocabularies) > 1 and "perplexity" in metrics:
        logger.warning("These models have different tokenizers, so their loss, perplexity and accuracy do not compare.")
    if output:
        places = list(examples.table.column("_place"))
        rows = [
            [places[row], name, scores.metric, total / count, round(count)]
            for name, _, scores in models
            for row, (total, count) in scores.by_row().items()
        ]
        write_sheet(output, [["place", "model", "metric", "value", "count"], *rows])
    if len(models) == 1:
        return metrics
    models.sort(key=lambda each: -each.scores.stats.sign * each.scores.value)
    ranked, best = [], models[0].scores
    for name, metrics, scores in models:
        verdict = None if scores is best else dataclasses.asdict(paired_verdict(best, scores))
        ranked.append({"model": name, **metrics, "ranked_by": scores.ranked_by, "verdict": verdict})
    return {"models": ranked}


def _cross_validated(resolved: ResolvedRecipe) -> Json | None:
    """A run's own scores, where its model has learned every row and nothing else is asked for."""
    folder, model = resolved.folder, resolved.recipe.model
    if not folder or resolved.settings.keys() - _OF_LOADING or getattr(model, "name", None) != str(folder.model):
        return None
    metrics = folder.read_metrics()
    if not (has_no_held_out_labels(folder) and metrics["tuned"]):
        return None
    return {**metrics["tuned"], "scoring": metrics["scoring"] | {"data": CROSS_VALIDATED}}


def replay(resolved: ResolvedRecipe, folder: RunFolder, data: Any = None) -> list[Json]:
    """Each checkpoint's step and metrics, oldest first."""
    with folder.locked():
        folder.write_lines("log.jsonl", folder.read_lines("log.jsonl"))  # Fails now, if it would after the scoring.
        if not (checkpoints := list(folder.checkpoints.whole())[::-1]):
            raise UserError(f"{folder.path} kept no checkpoint. Train with, say, save_steps=100 save_total_limit=10.")
        examples, curve = examples_to_score(resolved, data), []
        for checkpoint in checkpoints:
            model = _as_exported(resolved, examples.task, checkpoint)
            speed_up_inference(model.to(resolved.device))
            curve.append({"step": checkpoint.step, **score(model, examples, f"Step {checkpoint.step:,}").metrics})
            del model
        name, steps = examples.table.name, {each["step"] for each in curve}
        kept = [
            each for each in folder.read_lines("log.jsonl") if each.get("replay") != name or each["step"] not in steps
        ]
        added = [
            {"replay": name, **{key if key == "step" else f"eval_{key}": value for key, value in each.items()}}
            for each in curve
        ]
        folder.write_lines("log.jsonl", kept + added)
    write_report(folder)
    return curve


def _as_exported(resolved: ResolvedRecipe, task: Task, checkpoint: Checkpoint) -> PreTrainedModel:
    """The checkpoint with LoRA merged in and its weights rounded, as an export of it would be."""
    spec = task.spec
    if resolved.recipe.lora:
        base = resolved.open_base()
        if base.config.model_type == spec.config.model_type:  # The export's config has the run's labels.
            has_labels = any(name.endswith("Classification") for name in spec.config.architectures or ())
            base = dataclasses.replace(base, config=spec.config, new_head=has_labels)
        model = merge_adapters(open_task(resolved.recipe, base).load(stored_dtype(spec)), checkpoint.path)
    else:
        model = task.load(torch.float32)
        restore_weights(model, checkpoint.path)
    for weight in model.parameters():
        weight.data = weight.data.to(stored_dtype(spec)).float()
    return model
