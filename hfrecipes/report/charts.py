"""Line charts as SVG, from a run's log."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hfrecipes.report.markup import Html, tag

Points = list[tuple[float, float]]

# These can be told apart with any colour vision, and on white as on black.
COLOURS = ("#2f7ed8", "#e07b00", "#1f9e89", "#c2569b", "#8a8f98")
_WIDTH, _HEIGHT, _LEFT, _TOP, _RIGHT, _BOTTOM = 400, 220, 52, 10, 374, 188
_GREY = "#7d8592"
_MOST_POINTS = 400


@dataclass(frozen=True)
class Series:
    name: str
    points: Points
    dots: bool = False
    colour: int | None = None


def curve(log: Sequence[Mapping[str, Any]], key: str, replay: str | None = None) -> Points:
    """A step's last value. The export's score is left out, since it may be of other rows."""
    entries = (entry for entry in log if entry.get("replay") == replay and "export" not in entry)
    return sorted({entry["step"]: entry[key] for entry in entries if entry.get(key) is not None}.items())


def loss_series(log: Sequence[Mapping[str, Any]], metrics: Mapping[str, Any]) -> list[Series]:
    """Where the scored rows are also the validation rows, the base and the export are that curve's ends."""
    held_out = dict(curve(log, "eval_loss"))
    ends = [(0, metrics.get("base", {}).get("loss"))] + [
        (each["step"], each["eval_loss"]) for each in log if "export" in each
    ]
    ends = [(step, loss) for step, loss in ends if loss is not None]
    if metrics.get("verdict", {}).get("scored_on") == "test_data":
        others = [Series("validation", sorted(held_out.items()), dots=True), Series("test", ends, dots=True)]
    else:
        others = [Series("validation", sorted((dict(ends) | held_out).items()), dots=True)]
    return [Series("training", curve(log, "loss")), *others]


def chart(title: str, series: Sequence[Series]) -> Html | None:
    series = [each for each in series if each.points]
    if not series:
        return None
    steps, values = zip(*(point for each in series for point in each.points), strict=True)
    across, up = _ticks(0, max(*steps, 1), whole=True), _ticks(min(values), max(values))
    last = max(*steps, 1)
    across = [step for step in across if step <= last]

    def x(step: float) -> float:
        return round(_LEFT + step / last * (_RIGHT - _LEFT), 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (value - up[0]) / (up[-1] - up[0]) * (_BOTTOM - _TOP), 1)

    parts = [tag("line", x1=_LEFT, x2=_RIGHT, y1=y(value), y2=y(value), stroke=_GREY, opacity=0.25) for value in up]
    parts += [tag("text", f"{value:.4g}", x=_LEFT - 6, y=y(value) + 4, text_anchor="end") for value in up]
    parts += [tag("text", f"{step:,.0f}", x=x(step), y=_BOTTOM + 16, text_anchor="middle") for step in across]
    parts.append(tag("text", "step", x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 2, text_anchor="middle"))
    for number, each in enumerate(series):
        colour = COLOURS[(number if each.colour is None else each.colour) % len(COLOURS)]
        points = [(x(step), y(value)) for step, value in _thinned(each.points)]
        style = {"stroke": colour, "stroke_width": 1.8, "stroke_dasharray": "5 3" if each.dots else "none"}
        parts.append(tag("polyline", points=" ".join(f"{a},{b}" for a, b in points), fill="none", **style))
        if len(points) == 1 or (each.dots and len(points) < 40):
            parts += [tag("circle", cx=a, cy=b, r=3, fill=colour) for a, b in points]
        level = _HEIGHT + 14 + 16 * number
        parts.append(tag("line", x1=_LEFT, x2=_LEFT + 22, y1=level - 4, y2=level - 4, **style))
        parts.append(tag("text", each.name if len(each.name) < 48 else f"…{each.name[-46:]}", x=_LEFT + 28, y=level))
    size = {"viewBox": f"0 0 {_WIDTH} {_HEIGHT + 4 + 16 * len(series)}", "xmlns": "http://www.w3.org/2000/svg"}
    return tag(
        "svg", tag("title", title), *parts, role="img", font_size=12, font_family="sans-serif", fill=_GREY, **size
    )


def figure(title: str, series: Sequence[Series]) -> Html | None:
    drawn = chart(title, series)
    return drawn and tag("figure", tag("figcaption", title), drawn)


def _thinned(points: Points) -> Points:
    """The means of runs of points, where there are more than can be seen."""
    size = math.ceil(len(points) / _MOST_POINTS)
    runs = [points[start : start + size] for start in range(0, len(points), size)]
    return [(run[-1][0], sum(value for _, value in run) / len(run)) for run in runs]


def _ticks(low: float, high: float, *, whole: bool = False) -> list[float]:
    """Round values that enclose the range."""
    span = high - low if high - low > 1e-9 * abs(high) else abs(high) or 1
    power = 10 ** math.floor(math.log10(span / 5))
    step = max(next(power * factor for factor in (1, 2, 5, 10) if span / (power * factor) <= 5), whole)
    first = math.floor(low / step)
    return [number * step for number in range(first, max(math.ceil(high / step), first + 1) + 1)]
