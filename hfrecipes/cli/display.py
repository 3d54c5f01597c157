"""What the commands print."""

import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hfrecipes import ranks
from hfrecipes.cli.process import discard
from hfrecipes.invocation import can_be_pasted, quoted
from hfrecipes.metrics.terms import format_value
from hfrecipes.recipe.catalog import EVERYDAY, Summary
from hfrecipes.report.summary import (
    change_table,
    data_phrase,
    duration,
    findings,
    is_fit_to_ship,
    method_sentence,
    metric_table,
    paired_sentence,
    remark,
    run_table,
    stage_table,
    table_notes,
)
from hfrecipes.runs.folder import RunFolder
from hfrecipes.runs.writing import Json
from hfrecipes.terminal import plain

if TYPE_CHECKING:
    from hfrecipes.api.audit import AuditRow
    from hfrecipes.api.check import Check
    from hfrecipes.stages.teacher import Cost

LONGEST_EXAMPLE = 600
SHOWN_TO_LABEL = 5
SHOWN_SUSPECTS = 15


def show(text: str) -> None:
    if ranks.is_main():
        try:
            print(plain(text), flush=True)
        except OSError as error:
            discard(sys.stdout)
            raise OSError(error.errno, error.strerror, "Standard output") from None


def table(rows: Sequence[Sequence[str]], *, numbers: bool = True) -> str:
    rows = [[plain(cell) for cell in row] for row in rows]
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    lines = [
        "  ".join(
            cell.rjust(width) if at and numbers else cell.ljust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    ]
    return "\n".join(line.rstrip() for line in lines)


def recipe_list(summaries: Sequence[Summary]) -> str:
    rows = [
        [each.name, ", ".join(f"[{name}]" if name in each.optional else name for name in each.columns), each.purpose]
        for each in summaries
    ]
    everyday = len(EVERYDAY)
    sections = [["Everyday", "Columns", "Purpose"], *rows[:everyday], [""] * 3, ["Research", "", ""], *rows[everyday:]]
    listing = table(sections, numbers=False)
    return f"{listing}\n\nA [column] may be left out. Try one on its sample with: hfrecipes run {summaries[0].name}"


def scores(metrics: Json) -> str:
    method = method_sentence(metrics["scoring"], metrics["scoring"]["data"])
    rows = metric_table({"model": metrics})
    return f"{table(rows if len(rows[0]) > 2 else rows[1:])}\n\n{textwrap.fill(method, 100)}"


def sample(given: str, output: str, status: str, note: str, confidence: float | None = None) -> str:
    """An input with its output indented below it."""
    lines = [given or "(no input)", textwrap.indent(output.strip("\n"), "    ")] if output else [given or "(no input)"]
    return "\n".join([*lines, f"    [{said}]"] if (said := remark(status, note, confidence)) else lines)


def audit_summary(rows: Sequence["AuditRow"], output: Path | None, next_run: str) -> str:
    def short(row: "AuditRow") -> str:
        return textwrap.shorten(row.text[:500], 70, placeholder="…") or row.text[:70]

    asked, rated = [row for row in rows if row.label_next], [row for row in rows if row.suspicion is not None]
    parts, to_do = [], "Correct the labels there, and train on it:"
    if asked:
        shown = [[str(row.label_next), row.suggested, short(row)] for row in asked[:SHOWN_TO_LABEL]]
        parts.append(table([["label_next", "suggested", "text"], *shown], numbers=False))
        to_do = f"Fill in the labels of the first {len(asked):,}, and leave empty any that no label fits. Then:"
    if not asked or 2 * len(rated) > len(rows):  # A few labels are too few to vouch for each other.
        shown = [[f"{row.suspicion:.4f}", row.label, row.suggested, short(row)] for row in rated[:SHOWN_SUSPECTS]]
        parts.append(table([["suspicion", "label", "suggested", "text"], *shown], numbers=False))
    for number in sorted({row.label_group for row in rows if row.label_group}):
        group = [row for row in rows if row.label_group == number]
        examples = [short(row) for row in group if not row.label_next][:3]
        parts.append("\n  ".join([f"Group {number}, of {len(group):,} rows, may fit no label:", *examples]))
    if output:
        return "\n\n".join([*parts, f"Wrote all {len(rows):,} rows to {output}. {to_do}\n  {next_run}"])
    return "\n\n".join([*parts, "For all rows, as a sheet to fill in and train on, add --output FILE.xlsx"])


def ranking(models: Sequence[Json]) -> str:
    metric, best = models[0]["ranked_by"], models[0]["model"]
    others = [name for name in ("word_perplexity", "perplexity", "accuracy") if name in models[0] and name != metric]
    rows = [[each["model"], *(format_value(name, each[name]) for name in (metric, *others))] for each in models]
    lines = [paired_sentence(each["model"], best, each["verdict"]) for each in models[1:]]
    return "\n".join([table([["", metric, *others], *rows]), "", *lines])


def runs_table(rows: Sequence[Json]) -> str:
    def cell(name: str, value: Any) -> str:
        if name in measured and value is not None:
            return duration(value) if name == "seconds" else format_value(name, value)
        return "" if value is None else " ".join(str(value).split())

    if not rows:
        return "There are no runs here yet."
    names = list(rows[0])
    measured = [*names[names.index("loss") : names.index("verdict")], "seconds"] if "loss" in names else []
    return table([names, *([cell(name, value) for name, value in row.items()] for row in rows)], numbers=False)


def run_summary(folder: RunFolder, program: str, recipe: str, pushed: bool) -> str:
    record, metrics = folder.read_record(), folder.read_metrics()
    stats, path = metrics["train"], quoted(str(folder.path))
    samples = folder.read_lines("samples.jsonl")[:3]
    work = f"{stats['steps']:,} steps" if stats["steps"] else "a head on the frozen model,"
    parts = [
        f"Trained on {data_phrase(record.data)}: {work} in {duration(stats['seconds'])}.",
        "\n".join(findings(metrics)),
    ]
    if stats["steps"] and metrics["tuned"]:
        parts += [table(run_table(metrics)), table(change_table(metrics)), "\n".join(table_notes(metrics))]
    if metrics["tuned"] and len(metrics.get("stages", [])) > 1:
        parts.append(table(stage_table(metrics)))
    parts += [
        sample(
            each["input"],
            _shortened(each["output"]),
            "ok" if each["output"] else each["status"],
            each["note"],
            each.get("confidence"),
        )
        for each in samples
    ]
    parts += [f"{each['text']}\n  {program} {each['command']}" for each in metrics.get("advice", [])]
    text = samples[0]["input"] if samples else ""
    needs_columns = record.settings["data.prompt"] or (
        "data.columns.other_columns" in record.settings and " | " in text
    )
    example = quoted(text) if text and can_be_pasted(text) and not needs_columns else "--data FILE"
    commands = [f"generate {path} {example}"]
    if metrics["data"].get("unlabelled_rows") and "data.columns.label" in record.settings:
        commands.insert(0, f"audit {path} --output {quoted(folder.path / 'next.xlsx')}")
    if is_fit_to_ship(metrics) and not pushed:
        commands.append(f"push {path} YOUR_NAME/MODEL_NAME")
    if record.data.kind == "sample":
        recipe = quoted(recipe)
        commands.append(f"run {recipe} --data YOUR_FILE")
        if public := record.settings["data.public"]:
            commands.append(f"run {recipe} {public}")
    parts.append(
        f"The model is in {folder.model}, and the report in {folder.report}. Next:\n"
        + "\n".join(f"  {program} {line}" for line in commands)
    )
    return "\n\n".join(parts)


def _shortened(text: str) -> str:
    return text if len(text) <= 700 else text[:700] + " …"


def check_summary(check: "Check | Cost") -> str:
    from hfrecipes.stages.teacher import Cost  # It imports torch.

    if isinstance(check, Cost):
        return f"{check}\nNo row has an answer yet, so nothing else can be tried."
    found, estimate = check.data, check.estimate
    data, tokens = found.data, found.tokens
    left_out = ", which are left out" if data["leaked_left_out"] else ""
    facts = [
        f"{found.name}: {data['rows']:,} rows read, {data['train_rows']:,} to train on and "
        f"{data['eval_rows']:,} to score.",
        *([f"Unlabelled: {data['unlabelled_rows']:,}."] if "unlabelled_rows" in data else []),
        *(f"Dropped {count:,}: {reason}." for reason, count in data["dropped"].items()),
        f"Tokens in an example: {tokens['median']:,} at the median, {tokens['p95']:,} at the 95th percentile and "
        f"{tokens['longest']:,} at most.",
        f"Rows cut at objective.max_length={tokens['max_length']}: {data['truncated']:,}.",
        f"Unknown tokens: {tokens['unknown_share']:.2%}.",
        f"Training rows that repeat another: {found.duplicates:,}.",
        f"Rows to score that training has too, or nearly: {data['leaked']:,}{left_out}.",
        *found.remarks,
        *([str(check.teacher)] if check.teacher else []),
    ]
    if total := data.get("eval_exchanges"):
        facts.append(f"Scored exchanges that training has too, or nearly: {data['leaked_exchanges']:,} of {total:,}.")
    parts = ["\n".join(facts)]
    if found.cuts:
        parts.append("The first poems:\n" + textwrap.indent("\n".join(found.cuts), "  "))
    if found.encoded:
        parts.append("As the model sees them, with what is scored between ⟦ and ⟧:")
    parts += [textwrap.indent(_without_middle(text), "  ") for text in found.encoded]
    if not estimate.steps:
        worked = "Fitting a head, saving, reloading and answering all worked."
        return "\n\n".join([*parts, f"{worked}\nThe run should take about {duration(estimate.seconds)}."])
    parts.append(
        "A few steps, an evaluation, saving, reloading and generating all worked.\n"
        f"The run should take about {duration(estimate.seconds)}, of which {duration(estimate.training_seconds)} "
        f"are its {estimate.steps:,} steps. It needs about {estimate.memory_mb / 1024:.1f} GB of memory and "
        f"{estimate.disk_mb / 1024:.1f} GB of disk.\n{_ways(estimate.least_mb, estimate.device_mb)}"
    )
    return "\n\n".join(parts)


def _ways(least_mb: dict[str, int], device_mb: int) -> str:
    """Which way to train, leaving a fifth of the memory for larger passes."""
    full, lora, qlora = (f"{size / 1024:.1f}" for size in least_mb.values())
    roomy = next((way for way, size in least_mb.items() if size <= 0.8 * device_mb), "--qlora")
    return (
        f"Of the {device_mb / 1024:.1f} GB here, full tuning takes at least {full}, --lora {lora} and --qlora {qlora}. "
        + ("There is room to tune in full." if roomy == "full" else f"Use {roomy}.")
    )


def _without_middle(text: str) -> str:
    half = LONGEST_EXAMPLE // 2
    return text if len(text) <= LONGEST_EXAMPLE else f"{text[:half]} … {text[-half:]}"
