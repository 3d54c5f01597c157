"""What the commands print."""

import sys
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hfrecipes import ranks
from hfrecipes.cli.process import discard
from hfrecipes.metrics.terms import format_value
from hfrecipes.recipe.catalog import EVERYDAY, Summary
from hfrecipes.report.rendering import render
from hfrecipes.report.summary import (
    change_table,
    duration,
    method_sentence,
    metric_table,
    paired_sentence,
    remark,
    run_table,
    table_notes,
)
from hfrecipes.runs.writing import Json
from hfrecipes.terminal import plain

if TYPE_CHECKING:
    from hfrecipes.api.check import Check
    from hfrecipes.stages.teacher import Cost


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


def run_tables(metrics: Json) -> str:
    parts = [table(run_table(metrics)), table(change_table(metrics)), "\n".join(table_notes(metrics))]
    name, stages = metrics["verdict"]["metric"], metrics.get("stages", [])
    rows = [["stage", f"{name} on the scored rows", "time", "kept"]]
    for each in stages:
        kept = "yes" if each["kept"] else "no"
        rows.append([each["name"], format_value(name, each["score"]), duration(each["seconds"]), kept])
    return "\n\n".join([*parts, table(rows)] if len(stages) > 1 else parts)


def check_summary(check: "Check | Cost") -> str:
    from hfrecipes.stages.teacher import Cost  # It imports torch.

    if isinstance(check, Cost):
        return f"{check}\nNo row has an answer yet, so nothing else can be tried."
    return render("check.txt", check=check).rstrip()
