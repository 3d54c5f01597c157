"""Scores a run's checkpoints after the fact, and adds the curve to its log and report."""

import dataclasses
from typing import Any

import torch
from transformers import PreTrainedModel

from hfrecipes.api.evaluation import examples_to_score
from hfrecipes.api.resolving import ResolvedRecipe
from hfrecipes.compute.linear import speed_up_inference
from hfrecipes.errors import UserError
from hfrecipes.evaluate.scores import score
from hfrecipes.modeling.loading import stored_dtype
from hfrecipes.modeling.lora import merge_adapters
from hfrecipes.modeling.weights import restore_weights
from hfrecipes.report.page import write_report
from hfrecipes.runs.checkpoints import Checkpoint
from hfrecipes.runs.folder import RunFolder
from hfrecipes.runs.writing import Json
from hfrecipes.tasks.objective import open_task
from hfrecipes.tasks.task import Task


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
        model = merge_adapters(open_task(resolved.recipe, base).loader.load(stored_dtype(spec)), checkpoint.path)
    else:
        model = task.loader.load(torch.float32)
        restore_weights(model, checkpoint.path)
    for weight in model.parameters():
        weight.data = weight.data.to(stored_dtype(spec)).float()
    return model
