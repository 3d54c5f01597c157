"""A run's tables and their notes, for the terminal, the report and the model card alike."""

from collections.abc import Mapping, Sequence

from hfrecipes.data.records import counted
from hfrecipes.metrics.terms import format_change, format_interval, format_value, glossary
from hfrecipes.report.wording import without_leaked
from hfrecipes.runs.record import BASELINES, UNTRAINED, DataRecord, RunRecord
from hfrecipes.runs.writing import Json

_UNSHOWN = ("scoring", "nll")
_HEADINGS = {"tfidf": "TF-IDF", "few_shot": "few-shot", "bm25": "BM25"}


def metric_table(scores: Mapping[str, Json]) -> list[list[str]]:
    """A header, then a row for each metric. Each score has a column, and so has each baseline."""
    first = next(iter(scores.values()))
    prefixes = tuple(f"{kind}_" for kind in BASELINES)
    names = [name for name in dict.fromkeys(name for each in scores.values() for name in each) if name not in _UNSHOWN]
    baselines = [kind for kind in BASELINES if any(name.startswith(f"{kind}_") for name in first)]
    rows = [
        [name]
        + [format_value(name, each.get(name)) for each in scores.values()]
        + [
            format_value(name, max(each[key] for each in scores.values() if key in each))
            if (key := f"{kind}_{name}") in first
            else ""
            for kind in baselines
        ]
        for name in names
        if not name.startswith(prefixes)
    ]
    return [["", *scores, *(_HEADINGS.get(kind, kind) for kind in baselines)], *rows]


def run_table(metrics: Json) -> list[list[str]]:
    scores: dict[str, Json] = {name: dict(metrics[name]) for name in ("base", "tuned") if name in metrics}
    if "verdict" not in metrics:
        return metric_table(scores)
    for name, section in (("general_knowledge", "forgetting"), ("cut_off", "cut_off")):
        for model in scores if section in metrics else ():
            scores[model][name] = metrics[section][model]
    rows, data = metric_table(scores), metrics["data"]
    if copying := metrics.get("copying"):
        rows.append(["copied", "", format_value("copied", copying["share"])])
    if size := metrics.get("size"):
        sizes = [["weights, millions", *(f"{size[name] / 1e6:.1f}" for name in ("nonzero", "dense_weights"))]]
        speeds = {"speed, one row": "alone", "speed, a batch": "batched"} if "speedup" in size else {}
        sizes += [[name, f"{size['speedup'][key]:.2f}×", "1.00×"] for name, key in speeds.items()]
        between = [""] * (rows[0].index("dense") - 3)
        rows += [[name, "", own, *between, its] for name, own, its in sizes]
    if data.get("leaked_left_out"):
        rows.append(["rows not scored, being in training", "", f"{data['leaked']:,}"])
    if data.get("leaked_exchanges"):
        rows.append(["exchanges also in training", "", f"{data['leaked_exchanges']:,} of {data['eval_exchanges']:,}"])
    elif data["leaked"] and not data.get("leaked_left_out"):
        rows.append(["rows also in training", "", f"{data['leaked']:,} of {data['eval_rows']:,}"])
    if clean := without_leaked(metrics):
        rows.append([f"{clean[0]} without them", *clean[1:]])
    return [row + [""] * (len(rows[0]) - len(row)) for row in rows]


def change_table(metrics: Json) -> list[list[str]]:
    """The tuned model against each of the others. Stored runs may have `nll` for the loss."""
    verdict = metrics["verdict"]
    changes = [verdict, *verdict.get("rivals", []), verdict.get("evidence")]
    changes.append(metrics.get("forgetting") and metrics["forgetting"] | {"metric": "general_knowledge"})
    rows = [["", "change", "95% interval", "result"]]
    for each in filter(None, changes):
        name, other = each["metric"].replace("nll", "loss"), BASELINES.get(each.get("against"), "the base")
        figures = format_change(name, each["difference"]), format_interval(name, each["interval"])
        rows.append([f"{name} against {other}", *figures, each["result"]])
    return rows


def method_note(record: RunRecord, metrics: Json) -> str:
    return method_sentence(metrics["scoring"], record.scored_data.name if record.scored_data else "held-out data")


def table_notes(metrics: Json) -> list[str]:
    """What each column and row of the run's tables means."""
    parts = (metrics["scoring"].get("baseline") or "").split("; ")
    named = [part for part in parts if part.startswith((*UNTRAINED.values(), "frozen"))]
    trivial = ", or ".join(part for part in parts if part not in named)
    notes = [f"baseline: {trivial}"] if trivial else []
    notes += [part.replace(" is ", ": ", 1) for part in named]
    notes += glossary(row[0] for row in run_table(metrics))
    if "verdict" in metrics:
        notes.append("95% interval: where the change would lie on other rows like these; with 0 inside, it is unclear")
    if "size" in metrics:
        notes.append("dense: the tuned model before pruning")
    if "speedup" in metrics.get("size", {}):
        notes.append("speed: of a forward pass in plain transformers, in fp32 on the machine that trained it")
    if "sparsity" in metrics.get("tuned", {}):
        notes.append("The zeros make the file smaller once it is compressed, and no faster: pruning.speedup does that.")
    return notes


def confidence_table(metrics: Json) -> list[list[str]]:
    rows = [
        [f"{each['asked']:g}", format_value("accuracy", each["answered"]), format_value("accuracy", each["right"])]
        for each in metrics["confidence"]["precisions"]
    ]
    return [["--precision", "answered", "of those, right"], *rows]


def class_table(classes: Sequence[Json]) -> list[list[str]]:
    rows = [
        [each["label"], *(format_value(name, each[name]) for name in ("precision", "recall")), f"{each['rows']:,}"]
        for each in classes
    ]
    return [["label", "precision", "recall", "rows"], *rows]


def data_phrase(data: DataRecord) -> str:
    return f"the recipe's sample, {data.name}" if data.kind == "sample" else data.name


def method_sentence(method: Json, data: str) -> str:
    told = ("data", "rows", "scored", "precision", "unit", "baseline")
    details = ", ".join(f"{name}={value}" for name, value in method.items() if name not in told and value is not None)
    rows = counted(method["rows"], "row")
    scored = f"{method['scored']:,} {method.get('unit', 'tokens')}"
    return f"Scored {scored} in {rows} of {data}, in {method['precision']}, with {details}."


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def remark(status: str, note: str, confidence: float | None = None) -> str:
    if confidence is not None:  # In place of the model's own probability, with which the note begins.
        note = "; ".join([f"confidence {confidence:.1%}", *note.split("; ")[1:]])
    return ": ".join(filter(None, [{"ok": "", "cut_off": "cut off at --max-new-tokens"}.get(status, status), note]))
