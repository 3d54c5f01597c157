"""Puts a run's metrics into words, for the terminal, the report and the model card alike."""

from collections.abc import Mapping, Sequence

from hfrecipes.data.records import counted
from hfrecipes.runs import DataRecord, RunRecord
from hfrecipes.runs.record import BASELINES
from hfrecipes.runs.writing import Json

_RELATIONS = {"better": "better than", "worse": "worse than", "unclear": "not clearly apart from"}
_LINEAR = ("tfidf", "frozen")
_SHARES = ("accuracy", "coverage", "covered", "valid", "match", "sparsity", "precision", "recall", "recall_at_10")


def format_value(name: str, value: float | None) -> str:
    if value is None:
        return "n/a"
    if name.endswith(_SHARES):
        return f"{value:.1%}"
    if name.endswith(("perplexity", "bleu", "integrity")):
        return f"{value:,.2f}" if value < 1e7 else f"{value:.2e}"
    return f"{value:.3f}"


def metric_table(scores: Mapping[str, Json]) -> list[list[str]]:
    """A header, then a row for each metric. Each score has a column, and so has each baseline."""
    first = next(iter(scores.values()))
    prefixes = tuple(f"{kind}_" for kind in BASELINES)
    names = [name for name in dict.fromkeys(name for each in scores.values() for name in each) if name != "scoring"]
    if all(each.get("nll") == each.get("loss") for each in scores.values()):  # It only repeats the loss.
        names = [name for name in names if name != "nll"]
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
    return [["", *scores, *(kind.replace("tfidf", "TF-IDF") for kind in baselines)], *rows]


def run_table(metrics: Json) -> list[list[str]]:
    return metric_table({name: metrics[name] for name in ("base", "tuned") if name in metrics})


def method_note(record: RunRecord, metrics: Json) -> str:
    data = record.scored_data.name if record.scored_data else "held-out data"
    return " ".join([method_sentence(metrics["scoring"], data), *table_notes(metrics)])


def table_notes(metrics: Json) -> list[str]:
    names = metrics.get("tuned") or metrics["base"]
    notes = []
    if baseline := metrics["scoring"].get("baseline"):
        notes.append(f"The baseline is {baseline}.")
    if any(name.startswith("free_") for name in names):
        notes.append("free_ is the same metric with the constraint off.")
    if "sparsity" in names:
        notes.append("The zeros make the file smaller once it is compressed. They make inference no faster.")
    return notes


def findings(metrics: Json) -> list[str]:
    """The verdict on the base model, then how the run stands to its baselines, and what to beware of."""
    verdict, data = metrics["verdict"], metrics["data"]
    lines = _classifier_lines(metrics) + _verdict_lines(verdict)
    if data.get("leaked_exchanges"):
        lines.append(
            f"{data['leaked_exchanges']:,} of the {data['eval_exchanges']:,} scored exchanges, in "
            f"{counted(data['leaked'], 'conversation')}, are also in training, or nearly."
        )
    elif data["leaked"]:
        lines.append(f"{data['leaked']:,} of the {data['eval_rows']:,} scored rows are also training rows.")
    if clean := metrics.get("without_leaked"):
        before, after = (format_value(verdict["metric"], clean[each][verdict["metric"]]) for each in ("base", "tuned"))
        lines[-1] += f" Without them, {verdict['metric']} went from {before} to {after}."
    if copying := metrics.get("copying"):
        lines.append(
            f"{copying['share']:.0%} of the words in {copying['outputs']:,} outputs are copied from the training text, "
            f"in runs of {copying['run']} or whole."
        )
    return lines + verdict["warnings"]


def beaten_by(verdict: Json) -> list[str]:
    """The ways without fine-tuning that did clearly better."""
    rivals = verdict.get("rivals", [])
    return [BASELINES[each["against"]] for each in rivals if each["against"] in _LINEAR and each["result"] == "worse"]


def _classifier_lines(metrics: Json) -> list[str]:
    name, base = metrics["verdict"]["metric"], metrics["base"]
    others = [
        f"{BASELINES[kind]} {format_value(name, base[key])}" for kind in _LINEAR if (key := f"{kind}_{name}") in base
    ]
    if not others:
        return []
    figures = "; ".join([f"base {format_value(name, base[name])}", *others])
    title = "Accuracy" if name == "accuracy" else "Mean squared error"
    line = f"{title} {format_value(name, metrics['tuned'][name])} ({figures})."
    if winners := beaten_by(metrics["verdict"]):
        line += f" It loses to {' and to '.join(winners)}, with no fine-tuning. Do not ship it as it is."
    return [line]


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


def _verdict_lines(verdict: Json) -> list[str]:
    metric, difference = verdict["metric"], verdict["difference"]
    if difference is None:
        return [f"Unclear: held-out {metric} is not a finite number."]
    rows = "test" if verdict["scored_on"] == "test_data" else "held-out"
    amount = f"{100 * abs(difference):.1f} points" if metric.endswith(_SHARES) else f"{abs(difference):.3f}"
    change = f"{rows} {metric} {'fell' if difference <= 0 else 'rose'} by {amount}"
    if verdict["interval"] is None:
        return [f"Unclear: {change}, but {verdict['units']} held-out pieces are too few to tell. Raise data.eval_size."]
    opening = {"better": "Better than the base model", "worse": "Worse than the base model", "unclear": "Unclear"}
    lines = [f"{opening[verdict['result']]}: {change} (95% interval of the change: {_interval(verdict)})."]
    by_metric: dict[str, list[str]] = {}
    for each in verdict["rivals"]:
        relation = f"{_RELATIONS[each['result']]} {BASELINES[each['against']]} ({_interval(each)})"
        by_metric.setdefault("loss" if each["metric"] == "nll" else each["metric"], []).append(relation)
    return lines + [f"Its {metric} is {'; '.join(found)}." for metric, found in by_metric.items()]


def paired_sentence(second: str, first: str, verdict: Json) -> str:
    interval = f"95% interval {_interval(verdict)}" if verdict["interval"] else f"{verdict['units']} pieces are too few"
    change = f"{verdict['metric']} {_change(verdict['metric'], verdict['difference'])}, {interval}"
    return f"{second} is {_RELATIONS[verdict['result']]} {first} ({change})."


def _interval(verdict: Json) -> str:
    low, high = (_change(verdict["metric"], end) for end in verdict["interval"])
    return f"{low.removesuffix(' points')} to {high}"


def _change(metric: str, difference: float) -> str:
    return f"{100 * difference:+.1f} points" if metric.endswith(_SHARES) else f"{difference:+.3f}"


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
