"""Writes a model as a plain transformers folder."""

import dataclasses
import json
import shutil
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoModelForImageTextToText, PreTrainedModel

from hfrecipes.modeling.loading import load_model
from hfrecipes.modeling.older_readers import config_for_all, tokenizer_for_all
from hfrecipes.modeling.private import set_values_aside
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.modeling.towers import has_tower, put_under_tower
from hfrecipes.runs.writing import Json


def export_model(model: PreTrainedModel, spec: ModelSpec, dtype: torch.dtype, folder: Path) -> None:
    """Casts the model's weights to `dtype` in place, and saves them with the tokenizer."""
    model.to("cpu")
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.data = weight.data.to(dtype)
    if has_tower(spec.config) and not has_tower(model.config) and model.can_generate():
        whole = load_model(AutoModelForImageTextToText, dataclasses.replace(spec, adapter=None), dtype)
        model = put_under_tower(model, whole)
    if hasattr(model.config, "use_cache"):
        model.config.use_cache = True
    for path in spec.processor_files:
        shutil.copyfile(path, folder / path.name)
    model.save_pretrained(folder)
    spec.tokenizer.save_pretrained(folder)
    _edit(folder / "tokenizer_config.json", lambda stored: tokenizer_for_all(_without_local_details(stored), spec))
    _edit(folder / "config.json", lambda stored: set_values_aside(config_for_all(stored, model), folder))


def _edit(path: Path, change: Callable[[Json], Json]) -> None:
    changed = change(json.loads(path.read_text(encoding="utf-8")))
    path.write_text(json.dumps(changed, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _without_local_details(config: Json) -> Json:
    """The tokenizer notes where it was loaded from, which is nobody's business on the Hub."""
    local = {"name_or_path", "is_local", "local_files_only"}
    return {key: value for key, value in config.items() if key not in local and not key.endswith("_file")}
