"""Puts a run's figures into words, for the terminal and the model card alike."""

from collections.abc import Mapping
from typing import Any

from hfrecipes.runfolder import DataRecord

_SHARES = ("accuracy", "coverage", "covered", "valid")


def format_value(name: str, value: float | None) -> str:
    if value is None:
        return "n/a"
    if name.endswith(_SHARES):
        return f"{value:.1%}"
    if name.endswith(("perplexity", "bleu", "integrity")):
        return f"{value:,.2f}" if value < 1e7 else f"{value:.2e}"
    return f"{value:.3f}"


def metric_rows(*scores: Mapping[str, Any]) -> list[list[str]]:
    """A row for each metric, with a cell for each score. `nll` is left out where it only repeats the loss."""
    names = [name for name in dict.fromkeys(name for each in scores for name in each) if name != "scoring"]
    if all(each.get("nll") == each.get("loss") for each in scores):
        names = [name for name in names if name != "nll"]
    return [[name, *(format_value(name, each.get(name)) for each in scores)] for name in names]


def verdict_sentence(verdict: Mapping[str, Any]) -> str:
    change = f"held-out loss {'fell' if verdict['difference'] <= 0 else 'rose'} by {abs(verdict['difference']):.3f}"
    if verdict["interval"] is None:
        return f"Unclear: {change}, but {verdict['units']} held-out pieces are too few to tell. Raise data.eval_size."
    low, high = verdict["interval"]
    opening = {"better": "Better than the base model", "worse": "Worse than the base model", "unclear": "Unclear"}
    return f"{opening[verdict['result']]}: {change} (95% interval of the change: {low:+.3f} to {high:+.3f})."


def data_phrase(data: DataRecord) -> str:
    return f"the recipe's sample, {data.name}" if data.kind == "sample" else data.name


def method_sentence(method: Mapping[str, Any], data: str) -> str:
    told = ("data", "rows", "scored", "precision")
    details = ", ".join(f"{name}={value}" for name, value in method.items() if name not in told and value is not None)
    rows = f"{method['rows']:,} row{'s' * (method['rows'] != 1)}"
    return f"Scored {method['scored']:,} tokens in {rows} of {data}, in {method['precision']}, with {details}."
