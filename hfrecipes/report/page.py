"""The HTML pages of one run and of two, with their charts."""

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hfrecipes.errors import UserError
from hfrecipes.metrics.terms import describe
from hfrecipes.report import summary
from hfrecipes.report.exports import NOTE, export_table, export_verdict
from hfrecipes.report.rendering import render
from hfrecipes.report.summary import paired_sentence
from hfrecipes.runs.exports import current_exports
from hfrecipes.runs.folder import BASELINES, RunFolder
from hfrecipes.runs.writing import Json, to_json, write_atomically
from hfrecipes.terminal import plain

Points = list[tuple[float, float]]

# These can be told apart with any colour vision, and on white as on black.
COLOURS = ("#2f7ed8", "#e07b00", "#1f9e89", "#c2569b", "#8a8f98")
_GREY = "#7d8592"
_MOST_POINTS = 400
_STYLE: Any = {
    "svg.fonttype": "none",  # Text stays text, so a browser finds a font for any script.
    "svg.hashsalt": "hfrecipes",
    "path.simplify": False,
    "text.parse_math": False,
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.alpha": 0.25,
    **dict.fromkeys(
        ["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color", "grid.color"], _GREY
    ),
}

_TITLE = "Two runs compared"


@dataclass(frozen=True)
class Series:
    name: str
    points: Points
    dots: bool = False
    colour: int | None = None


def curve(log: Sequence[Json], key: str, replay: str | None = None) -> Points:
    """A step's last value. The export's score is left out, since it may be of other rows."""
    entries = (entry for entry in log if entry.get("replay") == replay and "export" not in entry)
    return sorted({entry["step"]: entry[key] for entry in entries if entry.get(key) is not None}.items())


def loss_series(log: Sequence[Json], metrics: Json) -> list[Series]:
    """Where the scored rows are also the validation rows, the base and the export are that curve's ends."""
    held_out = dict(curve(log, "eval_loss"))
    ends: Points = [(0, metrics.get("base", {}).get("loss"))]
    ends += [(each["step"], each["eval_loss"]) for each in log if "export" in each]
    ends = [(step, loss) for step, loss in ends if loss is not None]
    verdict = metrics.get("verdict", {})
    if verdict.get("validated_apart") or verdict.get("scored_on") == "test_data":
        others = [Series("validation", sorted(held_out.items()), dots=True), Series("test", ends, dots=True)]
    else:
        others = [Series("validation", sorted((dict(ends) | held_out).items()), dots=True)]
    return [Series("training", curve(log, "loss")), *others]


def chart(series: Sequence[Series]) -> str | None:
    """An `svg` element with no background, or None if there is nothing to draw."""
    series = [each for each in series if each.points]
    if not series:
        return None
    from matplotlib import style  # Importing it takes half a second.
    from matplotlib.figure import Figure

    # It warns of each character that its own font lacks.
    with style.context(["default", _STYLE]), warnings.catch_warnings(action="ignore"):
        figure = Figure(figsize=(4.6, 2.8), layout="constrained")
        axes, lines = figure.subplots(), []
        for number, each in enumerate(series):
            steps, values = zip(*_thinned(each.points), strict=True)
            colour = COLOURS[(number if each.colour is None else each.colour) % len(COLOURS)]
            marker = "o" if len(steps) == 1 or (each.dots and len(steps) < 40) else ""
            lines += axes.plot(steps, values, "--" if each.dots else "-", color=colour, marker=marker, markersize=4)
        axes.set(xlabel="step", xlim=(0, None))
        axes.locator_params("x", integer=True, nbins=6)
        names = [each.name if len(each.name) < 48 else f"…{each.name[-46:]}" for each in series]
        figure.legend(
            lines,
            list(map(plain, names)),
            loc="outside lower left",
            ncols=1 if max(map(len, names)) > 16 else 3,
            frameon=False,
        )
        figure.savefig(svg := io.StringIO(), format="svg", transparent=True, metadata={"Date": None, "Creator": None})
    return svg.getvalue()[svg.getvalue().index("<svg") :]


def _thinned(points: Points) -> Points:
    """The means of runs of points, where there are more than can be seen."""
    size = math.ceil(len(points) / _MOST_POINTS)
    runs = [points[start : start + size] for start in range(0, len(points), size)]
    return [(run[-1][0], sum(value for _, value in run) / len(run)) for run in runs]


def write_report(folder: RunFolder) -> None:
    record, metrics, log = folder.read_record(), folder.read_metrics(), folder.read_lines("log.jsonl")
    finished = "verdict" in metrics
    analysis = folder.read_optional("analysis.json") if finished else {}
    exports = current_exports(folder)
    page = render(
        "report.html",
        title=folder.path.resolve().name,
        record=record,
        metrics=metrics,
        log=log,
        curves={"Training": _training_charts(log, metrics), "Replayed checkpoints": _replay_charts(log)},
        samples=folder.read_lines("samples.jsonl") if finished else [],
        pieces=_pieces,
        confusion=analysis.get("confusion"),
        classes=analysis.get("classes"),
        confused=analysis.get("confused"),
        errors=analysis.get("errors"),
        worst=analysis.get("worst"),
        exports=export_table(exports) if exports else None,
        export_notes=[*map(export_verdict, exports), NOTE],
        counts=_count_table(metrics["data"]) if "data" in metrics else None,
        settings=[["setting", "value"], *([key, to_json(value)] for key, value in record.settings.items())],
    )
    write_atomically(folder.report, page)


def _training_charts(log: Sequence[Json], metrics: Json) -> dict[str, str | None]:
    if not log:
        return {}
    rate = Series("rate", curve(log, "learning_rate"))
    return {"Loss": chart(loss_series(log, metrics)), "Learning rate": chart([rate])}


def _replay_charts(log: Sequence[Json]) -> dict[str, str | None]:
    entries = [entry for entry in log if "replay" in entry]
    sources = dict.fromkeys(entry["replay"] for entry in entries)
    names = dict.fromkeys(key.removeprefix("eval_") for entry in entries for key in entry if key.startswith("eval_"))
    return {
        name: chart([Series(source, curve(log, f"eval_{name}", source), dots=True) for source in sources])
        for name in names
        if describe(name).is_shown and not name.startswith(tuple(BASELINES))
    }


def _pieces(text: str, spans: list[list[int]]) -> Iterator[tuple[str, bool]]:
    """The text in pieces, each with whether it is marked."""
    done = 0
    for start, end in sorted(spans):
        if start >= done:
            yield from ((text[done:start], False), (text[start:end], True))
            done = end
    yield text[done:], False


def _count_table(counts: Json) -> list[list[str]]:
    rows = {"Read": counts["rows"], "Trained on": counts["train_rows"], "Scored": counts["eval_rows"]}
    rows |= {"Mixed in": counts["mixed_rows"]} if "mixed_rows" in counts else {}
    rows |= {"Unlabelled": counts["unlabelled_rows"]} if "unlabelled_rows" in counts else {}
    rows |= {f"Left out: {reason}": count for reason, count in counts["dropped"].items()}
    leaked = "Not scored, being in training" if counts.get("leaked_left_out") else "Scored, and also in training"
    rows |= {"Cut to the window": counts["truncated"], leaked: counts["leaked"]}
    return [["", "rows"], *([name, f"{count:,}"] for name, count in rows.items())]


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
