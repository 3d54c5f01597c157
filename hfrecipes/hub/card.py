"""Fills the model card from a run folder. No training text and no local path goes into it."""

import ast
import re

from huggingface_hub import ModelCardData

from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.hub.push import PLACEHOLDER
from hfrecipes.models.spec import ModelSpec
from hfrecipes.objectives.base import Usage
from hfrecipes.recipe.spec import Recipe
from hfrecipes.runfolder import RunFolder, write_atomically
from hfrecipes.summary import SPARSITY_NOTE, data_phrase, method_sentence, metric_table, verdict_sentences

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

{method}{free}{sparse}

## Use

{usage}

## Training

| Setting | Value |
|---|---|
{training}
"""

_SHOWN = ("learning_rate", "per_device_train_batch_size", "gradient_accumulation_steps", "seed", "lora.r", "lora.alpha")


def write_card(folder: RunFolder, recipe: Recipe, spec: ModelSpec, source: str) -> None:
    record, metrics = folder.read_record(), folder.read_metrics()
    usage = _usage(recipe, spec)
    metadata = ModelCardData(
        library_name="transformers",
        base_model=record.base_model,
        pipeline_tag=usage.pipeline_tag if usage else None,
        datasets=[record.data.name.partition(":")[0]] if record.data.kind == "hub" else None,
        tags=["hfrecipes", *(["lora"] if recipe.lora else [])],
    )
    training = {
        **{name: record.settings[name] for name in _SHOWN if name in record.settings},
        **{name: metrics["train"][name] for name in ("steps", "tokens", "precision")},
        "training rows": metrics["data"]["train_rows"],
        "transformers": record.versions["transformers"],
    }
    scored_on = record.eval_data.name if record.eval_data else "held-out data"
    header, *rows = metric_table({"base": metrics["base"], "tuned": metrics["tuned"]})
    heading = [_row(["Metric", *map(str.capitalize, header[1:])]), "|---|" + "---:|" * len(header[1:])]
    card = _CARD.format(
        metadata=metadata.to_yaml(),
        title=escape(f"{record.base_model or 'A model'}, tuned for {record.recipe}"),
        purpose=escape((ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]),
        recipe=escape(record.recipe),
        data=escape(data_phrase(record.data)),
        sample=" That sample is small and made for trying the recipe out." * (record.data.kind == "sample"),
        verdict="\n\n".join(verdict_sentences(metrics["verdict"])),
        table="\n".join([*heading, *map(_row, rows)]),
        sparse=f" {SPARSITY_NOTE}" * bool(recipe.pruning),
        method=escape(method_sentence(metrics["scoring"], scored_on)),
        free=" A metric whose name starts with `free_` is measured with the constraint off."
        * any(name.startswith("free_") for name in metrics["tuned"]),
        usage=_usage_text(usage, recipe),
        training="\n".join(_row([name, str(value)]) for name, value in training.items()),
    )
    write_atomically(folder.model / "README.md", card)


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
    parts = [_code(f"{PLACEHOLDER}\n\n{usage.code}")]
    if recipe.data.prompt:
        parts.append("Replace each name in braces in the prompt with that column's value.")
    for sentence, code in usage.notes.items():
        parts += [sentence, _code(code)]
    return "\n\n".join(parts)


def _code(code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}python\n{code.rstrip()}\n{fence}"


def _row(cells: list[str]) -> str:
    return "| " + " | ".join(escape(cell) for cell in cells) + " |"


def escape(text: str) -> str:
    """Text that Markdown and HTML show as it is. An underscore inside a word is already safe."""
    text = " ".join(text.split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*\[\]|#~$!{}]|(?<![^\W_])_|_(?![^\W_])", lambda match: "\\" + match[0], text)
