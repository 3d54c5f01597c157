"""The HTML pages of one run and of two, with their charts."""

import io
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hfrecipes.errors import UserError
from hfrecipes.report import summary
from hfrecipes.report.exports import NOTE, export_table, export_verdict
from hfrecipes.report.rendering import render
from hfrecipes.runs.exports import current_exports
from hfrecipes.runs.folder import RunFolder
from hfrecipes.runs.writing import Json, to_json, write_atomically
from hfrecipes.terminal import plain

Points = list[tuple[float, float]]

_MOST_POINTS = 400
_STYLE = Path(__file__).parent / "templates" / "chart.mplstyle"
_TITLE = "Two runs compared"


@dataclass(frozen=True)
class Series:
    name: str
    points: Points
    dots: bool = False
    colour: int | None = None
    labels: Sequence[str] = ()
    """With one for each point, the points stand alone."""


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


def chart(series: Sequence[Series], **settings: object) -> str | None:
    """An `svg` element with no background, or None if there is nothing to draw. `settings` are the axes'."""
    series = [each for each in series if each.points]
    if not series:
        return None
    from matplotlib import style  # Importing it takes half a second.
    from matplotlib.figure import Figure

    # It warns of each character that its own font lacks.
    with style.context(["default", _STYLE]), warnings.catch_warnings(action="ignore"):
        figure = Figure()
        axes = figure.subplots()
        for number, each in enumerate(series):
            steps, values = zip(*_thinned(each.points), strict=True)
            colour = f"C{number if each.colour is None else each.colour}"
            marker = "o" if len(steps) == 1 or (each.dots and len(steps) < 40) else ""
            line = "" if each.labels else "--" if each.dots else "-"
            axes.plot(steps, values, linestyle=line, color=colour, marker=marker)
            for at, (label, point) in enumerate(zip(each.labels, each.points, strict=False)):
                axes.annotate(label, point, ((14, -14), (-7, -3))[at % 2], textcoords="offset points", ha="right")
        axes.set(**settings or {"xlabel": "step", "xlim": (0, None)})
        axes.locator_params("x", integer=True, nbins=6)
        names = [plain(each.name if len(each.name) < 48 else f"…{each.name[-46:]}") for each in series]
        figure.legend(axes.lines, names, loc="outside lower left", ncols=1 if max(map(len, names)) > 16 else 3)
        figure.savefig(svg := io.StringIO(), format="svg", metadata={"Date": None, "Creator": None})
    return svg.getvalue()[svg.getvalue().index("<svg") :]


def _thinned(points: Points) -> Points:
    """The means of runs of points, where there are more than can be seen."""
    size = math.ceil(len(points) / _MOST_POINTS)
    runs = [points[start : start + size] for start in range(0, len(points), size)]
    return [(run[-1][0], sum(value for _, value in run) / len(run)) for run in runs]


_DRAWING = {"chart": chart, "curve": curve, "loss_series": loss_series, "Series": Series}


def write_report(folder: RunFolder) -> None:
    record, metrics, log = folder.read_record(), folder.read_metrics(), folder.read_lines("log.jsonl")
    finished, exports = "verdict" in metrics, current_exports(folder)
    page = render(
        "report.html",
        title=folder.path.resolve().name,
        record=record,
        metrics=metrics,
        log=log,
        samples=folder.read_lines("samples.jsonl") if finished else [],
        analysis=folder.read_optional("analysis.json") if finished else {},
        config=folder.read_optional("model/config.json") if finished else {},
        exports=export_table(exports) if exports else None,
        export_notes=[*map(export_verdict, exports), NOTE],
        **_DRAWING,
    )
    write_atomically(folder.report, page)


def comparison_tables(found: Json) -> list[list[list[str]]]:
    """The settings that differ, and the tuned metrics."""
    settings = [
        [key, *(each if isinstance(each, str) else "not set" if each is None else to_json(each) for each in values)]
        for key, values in found["settings"].items()
    ]
    metrics = summary.metric_table(dict(zip("AB", found["tuned"], strict=True)))
    return [[["setting", "A", "B"], *settings], [row[:3] for row in metrics]]


def comparison_sentence(found: Json) -> str:
    return summary.paired_sentence("B", "A", found["verdict"]) if found["verdict"] else str(found["refused"])


def _is_comparison(path: Path) -> bool:
    with path.open("rb") as file:
        return f"<title>{_TITLE}</title>".encode() in file.read(2000)


def write_comparison(found: Json, folders: Sequence[RunFolder], path: Path) -> None:
    if path.exists() and not _is_comparison(path):
        raise UserError(f"{path} already exists, and is no comparison of two runs. Choose another --output.")
    values = {"found": found, "sentence": comparison_sentence(found), "tables": comparison_tables(found)}
    page = render("comparison.html", title=_TITLE, folders=folders, **values, **_DRAWING)
    try:
        write_atomically(path, page)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another --output.") from error
