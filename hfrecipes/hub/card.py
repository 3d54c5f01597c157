"""Fills the model card from a run folder. No training text and no local path goes into it."""

import ast

from huggingface_hub import EvalResult, ModelCardData

from hfrecipes import summary
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.hub.licence import base_licence
from hfrecipes.hub.markdown import PLACEHOLDER, code_block, escape, table_row
from hfrecipes.models.spec import ModelSpec
from hfrecipes.objectives.base import Usage
from hfrecipes.recipe.spec import Recipe
from hfrecipes.report.charts import chart, loss_series
from hfrecipes.runfolder import RunFolder, write_atomically

_CARD = """\
---
{metadata}
---

# {title}

{purpose}

Trained with the hfrecipes recipe {recipe} on {data}.{sample}

## Results

{verdict}

{table}

{method}

## Use

{usage}

It was saved with transformers {version}, and needs transformers 5 or later.

## Training
{plot}
| Setting | Value |
|---|---|
{training}
"""

_SHOWN = ("learning_rate", "per_device_train_batch_size", "gradient_accumulation_steps", "seed", "lora.r", "lora.alpha")


def write_card(folder: RunFolder, recipe: Recipe, spec: ModelSpec, base: ModelSpec, source: str) -> None:
    record, metrics = folder.read_record(), folder.read_metrics()
    usage = _usage(recipe, spec)
    task, data = usage.pipeline_tag if usage else "other", record.scored_data or record.data
    metadata = ModelCardData(
        library_name="transformers",
        base_model=record.base_model,
        pipeline_tag=task if usage else None,
        datasets=[_repository(record.data.name)] if record.data.kind == "hub" else None,
        tags=["hfrecipes", *(["lora"] if recipe.lora else [])],
        model_name=record.recipe,
        eval_results=[
            EvalResult(
                task, _repository(data.name) if data.kind == "hub" else "custom", data.name, name, round(value, 4)
            )
            for name, value in metrics["tuned"].items()
            if value is not None and not name.startswith(tuple(summary.RIVALS))
        ]
        or None,
        **base_licence(base),
    )
    if plot := chart("Loss", loss_series(folder.read_lines("log.jsonl"), metrics)):
        write_atomically(folder.model / "loss.svg", plot.replace("<svg", '<svg width="520"', 1))
    training = {
        **{name: record.settings[name] for name in _SHOWN if name in record.settings},
        **{name: metrics["train"][name] for name in ("steps", "tokens", "precision")},
        **({"base revision": revision} if (revision := record.settings.get("model.revision")) else {}),
        "training rows": metrics["data"]["train_rows"],
    }
    header, *rows = summary.metric_table({"base": metrics["base"], "tuned": metrics["tuned"]})
    heading = [table_row(["Metric", *map(str.capitalize, header[1:])]), "|---|" + "---:|" * len(header[1:])]
    card = _CARD.format(
        metadata=metadata.to_yaml(),
        title=escape(f"{record.base_model or 'A model'}, tuned for {record.recipe}"),
        purpose=escape((ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]),
        recipe=escape(record.recipe),
        data=escape(summary.data_phrase(record.data)),
        sample=" That sample is small and made for trying the recipe out." * (record.data.kind == "sample"),
        verdict="\n\n".join(summary.findings(metrics)),
        table="\n".join([*heading, *map(table_row, rows)]),
        method=escape(
            " ".join(
                [
                    summary.method_sentence(metrics["scoring"], summary.scored_phrase(record)),
                    *summary.table_notes(metrics),
                ]
            )
        ),
        version=record.versions["transformers"],
        plot="\n![Training and validation loss](loss.svg)\n" * bool(plot),
        usage=_usage_text(usage, recipe),
        training="\n".join(table_row([name, str(value)]) for name, value in training.items()),
    )
    write_atomically(folder.model / "README.md", card)


def _repository(name: str) -> str:
    return name.partition("@")[0].partition(":")[0]


def _usage(recipe: Recipe, spec: ModelSpec) -> Usage | None:
    """The prompt format, shown on a made-up input. None if the mapper cannot take one."""
    data = recipe.data
    row: Row = {name: ["dog", "river"] if data.columns[name] is list else "The morning" for name in data.input_columns}
    if data.prompt:
        row["prompt"] = data.prompt
    try:
        return recipe.objective.usage(spec, recipe.map(row | recipe.objective.example_input()))
    except UserError:
        return None


def _usage_text(usage: Usage | None, recipe: Recipe) -> str:
    if usage is None:
        return "Load it with transformers' Auto classes, and build the prompt as the recipe's mapper does."
    parts = [code_block(f"{PLACEHOLDER}\n\n{usage.code}")]
    if recipe.data.prompt:
        parts.append("Replace each name in braces in the prompt with that column's value.")
    for sentence, code in usage.notes.items():
        parts += [sentence, code_block(code)]
    return "\n\n".join(parts)
