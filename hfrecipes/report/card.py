"""Fills the model card from a run folder. No training text, file name or local path goes into it."""

import ast
from dataclasses import replace
from pathlib import Path

import yaml
from huggingface_hub import EvalResult, ModelCard, ModelCardData

from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.generate.predictor import Predictor, Usage
from hfrecipes.modeling.fetching import explained, fetch_file
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.recipe.spec import Recipe
from hfrecipes.report.page import chart, loss_series
from hfrecipes.report.rendering import PLACEHOLDER, PRIVATE_DATA, render
from hfrecipes.runs.folder import BASELINES, RunFolder, RunRecord
from hfrecipes.runs.writing import Json, write_atomically

_SHOWN = ("learning_rate", "per_device_train_batch_size", "gradient_accumulation_steps", "seed", "lora.r", "lora.alpha")


def base_licence(spec: ModelSpec) -> Json:
    """Its card's `license` fields. Nothing, if the card cannot be had."""
    try:
        data = ModelCard(_card_file(spec).read_text(encoding="utf-8"), ignore_metadata_errors=True).data.to_dict()
    except (UserError, OSError, ValueError, yaml.YAMLError):
        return {}
    fields = {
        name: data[name] for name in ("license", "license_name", "license_link") if isinstance(data.get(name), str)
    }
    if spec.hub_id and not fields.get("license_link", "https:").startswith("https:"):  # A file of the base's own.
        folder = f"https://huggingface.co/{spec.hub_id}/blob/{spec.revision or 'main'}"
        fields["license_link"] = f"{folder}/{fields['license_link']}"
    return fields


def _card_file(spec: ModelSpec) -> Path:
    if not spec.hub_id:
        return Path(spec.location) / "README.md"
    with explained(spec.name):
        return fetch_file(spec.hub_id, "README.md", spec.revision)


def write_card(
    folder: RunFolder, recipe: Recipe, predictor: Predictor, base: ModelSpec, source: str, teacher: str | None
) -> None:
    record, metrics = _without_file_names(folder.read_record()), folder.read_metrics()
    usage = _usage(recipe, predictor)
    task, data = usage.pipeline_tag if usage else "other", record.scored_data or record.data
    metadata = ModelCardData(
        library_name=usage.library if usage else "transformers",
        base_model=record.base_model,
        pipeline_tag=task if usage else None,
        datasets=[_repository(record.data.name)] if record.data.kind == "hub" else None,
        tags=["hfrecipes", "lora"] if recipe.lora else ["hfrecipes"],
        model_name=record.recipe,
        eval_results=[
            EvalResult(
                task, _repository(data.name) if data.kind == "hub" else "custom", data.name, name, round(value, 4)
            )
            for name, value in metrics["tuned"].items()
            if value is not None and not name.startswith(tuple(BASELINES))
        ]
        or None,
        **base_licence(base),
    )
    log = folder.read_lines("log.jsonl")
    if plot := chart(loss_series(log, metrics) if log else []):
        write_atomically(folder.model / "loss.svg", plot)
    training = {
        **{name: record.settings[name] for name in _SHOWN if name in record.settings and log},
        **{name: metrics["train"][name] for name in ("steps", "tokens", "precision")},
        **({"base revision": revision} if (revision := record.settings.get("model.revision")) else {}),
        **({"teacher": teacher} if teacher else {}),
        "training rows": metrics["data"]["train_rows"],
    }
    card = render(
        "card.md",
        metadata=metadata.to_yaml(),
        record=record,
        metrics=metrics,
        purpose=(ast.get_docstring(ast.parse(source)) or "").partition("\n")[0],
        usage=usage,
        placeholder=PLACEHOLDER,
        has_plot=bool(plot),
        training=training,
    )
    write_atomically(folder.model / "README.md", card)


def _without_file_names(record: RunRecord) -> RunRecord:
    sources = {name: getattr(record, name) for name in ("data", "eval_data", "test_data", "mix_data")}
    files = {name: replace(data, name=PRIVATE_DATA) for name, data in sources.items() if data and data.kind == "file"}
    return replace(record, **files)


def _repository(name: str) -> str:
    return name.partition("@")[0].partition(":")[0]


def _usage(recipe: Recipe, predictor: Predictor) -> Usage | None:
    """The prompt format, shown on a made-up input. None if the mapper cannot take one."""
    data = recipe.data
    made_up: dict[object, object] = {list: ["dog", "river"], dict: {}}
    row: Row = {name: made_up.get(data.columns[name], "The morning") for name in data.input_columns}
    if data.prompt:
        row["prompt"] = data.prompt
    try:
        return predictor.usage(lambda fields: recipe.map(row | fields))
    except UserError:
        return None
