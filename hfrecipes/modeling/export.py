"""Writes a model as a plain transformers folder."""

import dataclasses
import json
import shutil
from pathlib import Path

import torch
from transformers import AutoModelForImageTextToText, PreTrainedModel

from hfrecipes.modeling.loading import load_model
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.modeling.towers import has_tower, put_under_tower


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
    _drop_local_details(folder / "tokenizer_config.json")


def _drop_local_details(path: Path) -> None:
    """The tokenizer notes where it was loaded from, which is nobody's business on the Hub."""
    config = json.loads(path.read_text(encoding="utf-8"))
    local = {"name_or_path", "is_local", "local_files_only"}
    kept = {key: value for key, value in config.items() if key not in local and not key.endswith("_file")}
    path.write_text(json.dumps(kept, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
