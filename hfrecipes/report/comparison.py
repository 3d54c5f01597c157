"""A page for two runs: their verdict, what differs, and their curves over one another."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hfrecipes import summary
from hfrecipes.errors import UserError
from hfrecipes.report.charts import figure, loss_series
from hfrecipes.report.markup import document, table, tag
from hfrecipes.runfolder import RunFolder, to_json, write_atomically


def comparison_tables(found: Mapping[str, Any]) -> list[list[list[str]]]:
    """The settings that differ, and the tuned metrics."""
    settings = [
        [key, *(each if isinstance(each, str) else to_json(each) for each in values)]
        for key, values in found["settings"].items()
    ]
    metrics = summary.metric_table(dict(zip("AB", found["tuned"], strict=True)))
    return [[["setting", "A", "B"], *settings], [row[:3] for row in metrics]]


def comparison_sentence(found: Mapping[str, Any]) -> str:
    return summary.paired_sentence("B", "A", found["verdict"]) if found["verdict"] else str(found["refused"])


def write_comparison(found: Mapping[str, Any], folders: Sequence[RunFolder], path: Path) -> None:
    series = [
        replace(each, name=f"{letter}, {each.name}", colour=number)
        for number, (letter, folder) in enumerate(zip("AB", folders, strict=True))
        for each in loss_series(folder.read_lines("log.jsonl"), folder.read_metrics())[:2]
    ]
    settings, metrics = comparison_tables(found)
    page = document(
        "Two runs compared",
        tag("h1", "Two runs compared"),
        *(tag("p", f"{letter}: {name}", class_="soft") for letter, name in zip("AB", found["runs"], strict=True)),
        tag("div", tag("p", comparison_sentence(found)), class_="verdict"),
        tag("div", tag("div", table(metrics)), figure("Loss", series), class_="pair"),
        tag("h2", "Settings that differ"),
        table(settings, numbers=False),
    )
    try:
        write_atomically(path, page)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another --output.") from error
