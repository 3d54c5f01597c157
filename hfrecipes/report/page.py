"""`report.html`: the verdict first, and then the evidence."""

from collections.abc import Iterator, Sequence

from hfrecipes.report.charts import Series, chart, curve, loss_series
from hfrecipes.report.exports import NOTE, export_table, export_verdict
from hfrecipes.report.rendering import render
from hfrecipes.runs.exports import current_exports
from hfrecipes.runs.folder import RunFolder
from hfrecipes.runs.record import BASELINES
from hfrecipes.runs.writing import Json, to_json, write_atomically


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
        if not name.startswith(("nll", *BASELINES))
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
    rows |= {f"Left out: {reason}": count for reason, count in counts["dropped"].items()}
    leaked = "Not scored, being in training" if counts.get("leaked_left_out") else "Scored, and also in training"
    rows |= {"Cut to the window": counts["truncated"], leaked: counts["leaked"]}
    return [["", "rows"], *([name, f"{count:,}"] for name, count in rows.items())]
