"""Puts a run's figures into words, for the terminal, the report and the model card alike."""

from collections.abc import Mapping
from typing import Any

from hfrecipes.runfolder import DataRecord, RunRecord

RIVALS = {"baseline": "the baseline", "chance": "chance"}
"""Prefixes of a metric's name, for what that metric comes to without learning."""

_RELATIONS = {"better": "better than", "worse": "worse than", "unclear": "not clearly apart from"}
_SHARES = ("accuracy", "coverage", "covered", "valid", "match", "sparsity", "precision", "recall", "recall_at_10")


def format_value(name: str, value: float | None) -> str:
    if value is None:
        return "n/a"
    if name.endswith(_SHARES):
        return f"{value:.1%}"
    if name.endswith(("perplexity", "bleu", "integrity")):
        return f"{value:,.2f}" if value < 1e7 else f"{value:.2e}"
    return f"{value:.3f}"


def metric_table(scores: Mapping[str, Mapping[str, Any]]) -> list[list[str]]:
    """A header, then a row for each metric. Each score has a column, and so has each rival."""
    first = next(iter(scores.values()))
    prefixes = tuple(f"{rival}_" for rival in RIVALS)
    names = [name for name in dict.fromkeys(name for each in scores.values() for name in each) if name != "scoring"]
    if all(each.get("nll") == each.get("loss") for each in scores.values()):  # It only repeats the loss.
        names = [name for name in names if name != "nll"]
    rivals = [rival for rival in RIVALS if any(name.startswith(f"{rival}_") for name in first)]
    rows = [
        [name]
        + [format_value(name, each.get(name)) for each in scores.values()]
        + [
            format_value(name, max(each.get(key, first[key]) for each in scores.values()))
            if (key := f"{rival}_{name}") in first
            else ""
            for rival in rivals
        ]
        for name in names
        if not name.startswith(prefixes)
    ]
    return [["", *scores, *rivals], *rows]


def table_notes(metrics: Mapping[str, Any]) -> list[str]:
    names = metrics.get("tuned", metrics["base"])
    notes = [f"The baseline is {baseline}." for baseline in [metrics["scoring"].get("baseline")] if baseline]
    notes += ["free_ is the same metric with the constraint off."] * any(name.startswith("free_") for name in names)
    sparse = "The zeros make the file smaller once it is compressed. They make inference no faster."
    return notes + [sparse] * ("sparsity" in names)


def findings(metrics: Mapping[str, Any]) -> list[str]:
    """The verdict on the base model, then how the run stands to its rivals, and what to beware of."""
    verdict, data = metrics["verdict"], metrics["data"]
    lines = _verdict_lines(verdict)
    if data["leaked"]:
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


def _verdict_lines(verdict: Mapping[str, Any]) -> list[str]:
    metric, difference = verdict["metric"], verdict["difference"]
    if difference is None:
        return [f"Unclear: held-out {metric} is not a finite number."]
    rows = "test" if verdict["scored_on"] == "test_data" else "held-out"
    change = f"{rows} {metric} {'fell' if difference <= 0 else 'rose'} by {abs(difference):.3f}"
    if verdict["interval"] is None:
        return [f"Unclear: {change}, but {verdict['units']} held-out pieces are too few to tell. Raise data.eval_size."]
    opening = {"better": "Better than the base model", "worse": "Worse than the base model", "unclear": "Unclear"}
    lines = [f"{opening[verdict['result']]}: {change} (95% interval of the change: {_interval(verdict)})."]
    by_metric: dict[str, list[str]] = {}
    for each in verdict["rivals"]:
        relation = f"{_RELATIONS[each['result']]} {RIVALS[each['against']]} ({_interval(each)})"
        by_metric.setdefault("Log perplexity" if each["metric"] == "nll" else each["metric"], []).append(relation)
    return lines + [f"{metric} is {' and '.join(found)}." for metric, found in by_metric.items()]


def paired_sentence(second: str, first: str, verdict: Mapping[str, Any]) -> str:
    interval = f"95% interval {_interval(verdict)}" if verdict["interval"] else f"{verdict['units']} pieces are too few"
    change = f"{verdict['metric']} {verdict['difference']:+.3f}, {interval}"
    return f"{second} is {_RELATIONS[verdict['result']]} {first} ({change})."


def _interval(verdict: Mapping[str, Any]) -> str:
    return "{:+.3f} to {:+.3f}".format(*verdict["interval"])


def data_phrase(data: DataRecord) -> str:
    return f"the recipe's sample, {data.name}" if data.kind == "sample" else data.name


def scored_phrase(record: RunRecord) -> str:
    return record.scored_data.name if record.scored_data else "held-out data"


def method_sentence(method: Mapping[str, Any], data: str) -> str:
    told = ("data", "rows", "scored", "precision", "unit", "baseline")
    details = ", ".join(f"{name}={value}" for name, value in method.items() if name not in told and value is not None)
    rows = f"{method['rows']:,} row{'s' * (method['rows'] != 1)}"
    scored = f"{method['scored']:,} {method.get('unit', 'tokens')}"
    return f"Scored {scored} in {rows} of {data}, in {method['precision']}, with {details}."


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def remark(status: str, note: str) -> str:
    return ": ".join(filter(None, [{"ok": "", "cut_off": "cut off at --max-new-tokens"}.get(status, status), note]))
