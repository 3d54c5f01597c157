"""A page for two runs: their verdict, what differs, and their curves over one another."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hfrecipes.errors import UserError
from hfrecipes.report import summary
from hfrecipes.report.charts import chart, loss_series
from hfrecipes.report.rendering import render
from hfrecipes.report.wording import paired_sentence
from hfrecipes.runs.folder import RunFolder
from hfrecipes.runs.writing import Json, to_json, write_atomically

_TITLE = "Two runs compared"


def comparison_tables(found: Json) -> list[list[list[str]]]:
    """The settings that differ, and the tuned metrics."""
    settings = [
        [key, *(each if isinstance(each, str) else to_json(each) for each in values)]
        for key, values in found["settings"].items()
    ]
    metrics = summary.metric_table(dict(zip("AB", found["tuned"], strict=True)))
    return [[["setting", "A", "B"], *settings], [row[:3] for row in metrics]]


def comparison_sentence(found: Json) -> str:
    return paired_sentence("B", "A", found["verdict"]) if found["verdict"] else str(found["refused"])


def _is_comparison(path: Path) -> bool:
    with path.open("rb") as file:
        return f"<title>{_TITLE}</title>".encode() in file.read(2000)


def write_comparison(found: Json, folders: Sequence[RunFolder], path: Path) -> None:
    if path.exists() and not _is_comparison(path):
        raise UserError(f"{path} already exists, and is no comparison of two runs. Choose another --output.")
    series = [
        replace(each, name=f"{letter}, {each.name}", colour=number)
        for number, (letter, folder) in enumerate(zip("AB", folders, strict=True))
        for each in loss_series(folder.read_lines("log.jsonl"), folder.read_metrics())[:2]
    ]
    settings, metrics = comparison_tables(found)
    values = {"runs": found["runs"], "sentence": comparison_sentence(found), "metrics": metrics, "settings": settings}
    page = render("comparison.html", title=_TITLE, loss=chart(series), **values)
    try:
        write_atomically(path, page)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another --output.") from error
