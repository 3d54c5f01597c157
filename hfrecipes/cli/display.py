"""What the commands print."""

import re
import shlex
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from hfrecipes.recipe.catalog import EVERYDAY, Summary
from hfrecipes.runfolder import RunFolder
from hfrecipes.summary import SPARSITY_NOTE, data_phrase, duration, method_sentence, metric_table, verdict_sentences

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def plain(text: str) -> str:
    """Text that a terminal shows and does not obey. The escapes are JSON's, so JSON stays what it was."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def table(rows: Sequence[Sequence[str]], *, numbers: bool = True) -> str:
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


def scores(metrics: Mapping[str, Any]) -> str:
    method = method_sentence(metrics["scoring"], metrics["scoring"]["data"])
    rows = metric_table({"model": metrics})
    return f"{table(rows if len(rows[0]) > 2 else rows[1:])}\n\n{textwrap.fill(method, 100)}"


def sample(given: str, output: str, status: str, note: str) -> str:
    """An input with its output indented below it."""
    lines = [given or "(no input)", textwrap.indent(output.strip("\n"), "    ")] if output else [given or "(no input)"]
    return "\n".join([*lines, f"    [{said}]"] if (said := remark(status, note)) else lines)


def remark(status: str, note: str) -> str:
    return ": ".join(filter(None, [{"ok": "", "cut_off": "cut off at --max-new-tokens"}.get(status, status), note]))


def run_summary(folder: RunFolder, program: str, recipe: str, pushed: bool) -> str:
    record, metrics = folder.read_record(), folder.read_metrics()
    data, effort, path = metrics["data"], metrics["train"], shlex.quote(str(folder.path))
    samples = folder.read_lines("samples.jsonl")
    parts = [
        f"Trained on {data_phrase(record.data)}: {effort['steps']:,} steps in {duration(effort['seconds'])}.",
        table(metric_table({"base": metrics["base"], "tuned": metrics["tuned"]})),
        "\n".join(verdict_sentences(metrics["verdict"])),
    ]
    if any(name.startswith("free_") for name in metrics["tuned"]):
        parts[1] += "\n(free_ is the same metric with the constraint off.)"
    if "sparsity" in metrics["tuned"]:
        parts[1] += f"\n({SPARSITY_NOTE})"
    if data["leaked"]:
        parts[-1] += f"\n{data['leaked']:,} of the {data['eval_rows']:,} scored rows are also training rows."
    parts += [
        sample(each["input"], _shortened(each["output"]), "ok" if each["output"] else each["status"], each["note"])
        for each in samples
    ]
    example = (
        shlex.quote(samples[0]["input"])
        if samples[0]["input"] and not record.settings["data.prompt"]
        else "--data FILE"
    )
    commands = [f"generate {path} {example}"] + [f"push {path} YOUR_NAME/MODEL_NAME"] * (not pushed)
    if record.data.kind == "sample":
        recipe = shlex.quote(recipe)
        commands.append(f"run {recipe} --data YOUR_FILE")
        commands += [f"run {recipe} {public}" for public in [record.settings["data.public"]] if public]
    parts.append(f"The model is in {folder.model}. Next:\n" + "\n".join(f"  {program} {line}" for line in commands))
    return "\n\n".join(parts)


def _shortened(text: str) -> str:
    return text if len(text) <= 700 else text[:700] + " …"
