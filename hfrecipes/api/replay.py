"""Scores a run's checkpoints after the fact, and adds the curve to its log and report."""

import dataclasses
from typing import Any

import torch

from hfrecipes.api.evaluation import examples_to_score
from hfrecipes.api.scores import score
from hfrecipes.api.subject import Subject, configured
from hfrecipes.errors import UserError
from hfrecipes.models.loading import stored_dtype
from hfrecipes.models.lora import merge_adapters
from hfrecipes.models.opening import open_model
from hfrecipes.models.spec import ModelSpec
from hfrecipes.models.weights import restore_weights
from hfrecipes.report.page import write_report
from hfrecipes.runfolder import RunFolder
from hfrecipes.runfolder.checkpoints import Checkpoint
from hfrecipes.scoring.linear import speed_up_inference


def replay(subject: Subject, folder: RunFolder, data: Any = None) -> list[dict[str, Any]]:
    """Each checkpoint's step and metrics, oldest first."""
    with folder.locked():
        if not (checkpoints := list(folder.checkpoints.whole())[::-1]):
            raise UserError(f"{folder.path} kept no checkpoint. Train with, say, save_steps=100 save_total_limit=10.")
        examples, curve = examples_to_score(subject, data), []
        for checkpoint in checkpoints:
            model = _as_exported(subject, folder, examples.spec, checkpoint)
            speed_up_inference(model.to(subject.device))
            curve.append({"step": checkpoint.step, **score(model, examples, f"Step {checkpoint.step:,}").metrics})
            del model
        name, steps = examples.table.name, {each["step"] for each in curve}
        kept = [
            each for each in folder.read_lines("log.jsonl") if each.get("replay") != name or each["step"] not in steps
        ]
        added = [
            {"replay": name, **{"eval_" * (key != "step") + key: value for key, value in each.items()}}
            for each in curve
        ]
        folder.write_lines("log.jsonl", kept + added)
    write_report(folder)
    return curve


def _as_exported(subject: Subject, folder: RunFolder, spec: ModelSpec, checkpoint: Checkpoint) -> Any:
    """The checkpoint with LoRA merged in and its weights rounded, as an export of it would be."""
    objective = subject.recipe.objective
    if subject.recipe.lora:
        record = folder.read_record()
        trusted = {"model.trust_remote_code": spec.trust_remote_code}
        started_as = Subject(subject.file, configured(subject.file, record.overrides | trusted), {})
        base = open_model(started_as.pinned(record).recipe.model)
        if base.config.model_type == spec.config.model_type:  # The export's config has the run's labels.
            base = dataclasses.replace(base, config=spec.config, new_head=hasattr(spec.config, "usual_label"))
        model = merge_adapters(objective.load(base, stored_dtype(spec)), checkpoint.path)
    else:
        model = objective.load(spec, torch.float32)
        restore_weights(model, checkpoint.path)
    for weight in model.parameters():
        weight.data = weight.data.to(stored_dtype(spec)).float()
    objective.configure(model, spec)
    return model
