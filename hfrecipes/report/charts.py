"""Line charts as SVG, from a run's log."""

import io
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hfrecipes.escaping import plain
from hfrecipes.runs.writing import Json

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
