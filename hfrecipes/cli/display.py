"""What the commands print."""

import sys
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hfrecipes import ranks
from hfrecipes.cli.process import discard
from hfrecipes.escaping import plain
from hfrecipes.invocation import can_be_pasted, quoted
from hfrecipes.metrics.terms import format_value
from hfrecipes.recipe.catalog import EVERYDAY, Summary
from hfrecipes.report.summary import (
    change_table,
    data_phrase,
    duration,
    method_sentence,
    metric_table,
    remark,
    run_table,
    table_notes,
)
from hfrecipes.report.wording import findings, is_fit_to_ship, paired_sentence
from hfrecipes.runs.folder import RunFolder
from hfrecipes.runs.writing import Json

if TYPE_CHECKING:
    from hfrecipes.api.audit import Suspect


def show(text: str) -> None:
    if ranks.is_main():
        try:
            print(plain(text), flush=True)
        except OSError as error:
            discard(sys.stdout)
            raise OSError(error.errno, error.strerror, "Standard output") from None


def table(rows: Sequence[Sequence[str]], *, numbers: bool = True) -> str:
    rows = [[plain(cell) for cell in row] for row in rows]
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    lines = [
        "  ".join(
            cell.rjust(width) if at and numbers else cell.ljust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    ]
    return "\n".join(line.rstrip() for line in lines)


def recipe_list(summaries: Sequence[Summary]) -> str:
    rows = [
        [each.name, ", ".join(f"[{name}]" if name in each.optional else name for name in each.columns), each.purpose]
        for each in summaries
    ]
    everyday = len(EVERYDAY)
    sections = [["Everyday", "Columns", "Purpose"], *rows[:everyday], [""] * 3, ["Research", "", ""], *rows[everyday:]]
    listing = table(sections, numbers=False)
    return f"{listing}\n\nA [column] may be left out. Try one on its sample with: hfrecipes run {summaries[0].name}"


def scores(metrics: Json) -> str:
    method = method_sentence(metrics["scoring"], metrics["scoring"]["data"])
    rows = metric_table({"model": metrics})
    return f"{table(rows if len(rows[0]) > 2 else rows[1:])}\n\n{textwrap.fill(method, 100)}"


def sample(given: str, output: str, status: str, note: str, confidence: float | None = None) -> str:
    """An input with its output indented below it."""
    lines = [given or "(no input)", textwrap.indent(output.strip("\n"), "    ")] if output else [given or "(no input)"]
    return "\n".join([*lines, f"    [{said}]"] if (said := remark(status, note, confidence)) else lines)


def suspects(found: Sequence["Suspect"]) -> str:
    rows = [
        [f"{each.suspicion:.4f}", each.label, each.suggested, textwrap.shorten(each.text[:500], 70, placeholder="…")]
        for each in found[:15]
        if each.suspicion is not None
    ]
    return table([["suspicion", "label", "suggested", "text"], *rows], numbers=False)


def ranking(models: Sequence[Json]) -> str:
    metric, best = models[0]["ranked_by"], models[0]["model"]
    others = [name for name in ("word_perplexity", "perplexity", "accuracy") if name in models[0] and name != metric]
    rows = [[each["model"], *(format_value(name, each[name]) for name in (metric, *others))] for each in models]
    lines = [paired_sentence(each["model"], best, each["verdict"]) for each in models[1:]]
    return "\n".join([table([["", metric, *others], *rows]), "", *lines])


def runs_table(rows: Sequence[Json]) -> str:
    def cell(name: str, value: Any) -> str:
        if name in measured and value is not None:
            return duration(value) if name == "seconds" else format_value(name, value)
        return "" if value is None else " ".join(str(value).split())

    if not rows:
        return "There are no runs here yet."
    names = list(rows[0])
    measured = [*names[names.index("loss") : names.index("verdict")], "seconds"] if "loss" in names else []
    return table([names, *([cell(name, value) for name, value in row.items()] for row in rows)], numbers=False)


def run_summary(folder: RunFolder, program: str, recipe: str, pushed: bool) -> str:
    record, metrics = folder.read_record(), folder.read_metrics()
    stats, path = metrics["train"], quoted(str(folder.path))
    samples = folder.read_lines("samples.jsonl")[:3]
    parts = [
        f"Trained on {data_phrase(record.data)}: {stats['steps']:,} steps in {duration(stats['seconds'])}.",
        "\n".join(findings(metrics)),
        table(run_table(metrics)),
        table(change_table(metrics)),
        "\n".join(table_notes(metrics)),
    ]
    parts += [
        sample(
            each["input"],
            _shortened(each["output"]),
            "ok" if each["output"] else each["status"],
            each["note"],
            each.get("confidence"),
        )
        for each in samples
    ]
    parts += [f"{each['text']}\n  {program} {each['command']}" for each in metrics.get("advice", [])]
    text = samples[0]["input"]
    needs_columns = record.settings["data.prompt"] or (
        "data.columns.other_columns" in record.settings and " | " in text
    )
    example = quoted(text) if text and can_be_pasted(text) and not needs_columns else "--data FILE"
    commands = [f"generate {path} {example}"]
    if is_fit_to_ship(metrics) and not pushed:
        commands.append(f"push {path} YOUR_NAME/MODEL_NAME")
    if record.data.kind == "sample":
        recipe = quoted(recipe)
        commands.append(f"run {recipe} --data YOUR_FILE")
        if public := record.settings["data.public"]:
            commands.append(f"run {recipe} {public}")
    parts.append(
        f"The model is in {folder.model}, and the report in {folder.report}. Next:\n"
        + "\n".join(f"  {program} {line}" for line in commands)
    )
    return "\n\n".join(parts)


def _shortened(text: str) -> str:
    return text if len(text) <= 700 else text[:700] + " …"
