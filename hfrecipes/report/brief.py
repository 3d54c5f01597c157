"""The summary that ends a run, fitted to a terminal's screen."""

import json
import math
import re
import textwrap
from contextlib import suppress
from unicodedata import east_asian_width

from hfrecipes.invocation import can_be_pasted, quoted
from hfrecipes.report.rendering import render, with_calls
from hfrecipes.runs.folder import MORE_ROWS, RunFolder
from hfrecipes.runs.writing import Json, to_json
from hfrecipes.terminal import plain

WIDTH, HEIGHT = 80, 24
_LINES = [(2, 3, 3), (2, 2, 2), (1, 2, 2), (1, 2, 1), (1, 1, 1)]
_LAYOUTS = [(3, lines, False) for lines in _LINES] + [(count, _LINES[-1], True) for count in (3, 2, 1, 0)]
"""How many samples, the lines of an input, an output and a right answer, and whether sentences run on."""


def run_summary(folder: RunFolder, program: str | None, recipe: str, pushed: bool) -> str:
    """With no `program`, the next steps are Python. The first layout that fits is taken: only samples are cut."""
    samples = [each | _answers(each) for each in folder.read_lines("samples.jsonl")[:3]]
    typed = [each["input"] for each in samples if can_be_pasted(each["input"]) and "\n" not in each["input"]]
    values = {"folder": folder, "record": folder.read_record(), "metrics": folder.read_metrics(), "pushed": pushed}
    values |= {"program": program, "recipe": recipe, "example": min(typed, key=len, default="")}
    values |= {"quoted": quoted, "fitted": _fitted, "more_rows": MORE_ROWS}
    for count, lines, is_tight in _LAYOUTS:
        text = render("summary.txt", samples=samples[:count], lines=lines, is_tight=is_tight, **values).rstrip()
        if sum(math.ceil(_columns(line) / WIDTH) or 1 for line in text.split("\n")) <= HEIGHT:
            break
    return text


def _answers(sample: Json) -> Json:
    """The model's and the right one, in words. Spans and fields that differ come first, since a line may be cut."""
    given, output, wanted = sample["input"], sample["output"], sample.get("reference")
    before, blank, after = given.partition("[MASK]")
    if blank:
        output = output.removeprefix(before).removesuffix(after)
    if found := re.fullmatch(r"(rank [\d, ]+ of \d+); first: (.*)", output, re.DOTALL):
        is_first = re.match(r"rank 1\b", output)
        return {"output": found[2], "wanted": found[2] if is_first else wanted and f"({found[1]}) {wanted}"}
    if wanted is None or (truth := _parts(wanted)) is None:
        return {"output": with_calls(output), "wanted": wanted and with_calls(wanted)}
    said = _parts(output)
    shared = [part for part in said or [] if part in truth]

    def listed(parts: list[str]) -> str:
        return "; ".join([part for part in parts if part not in shared] + shared)

    return {"output": output if said is None else listed(said), "wanted": listed(truth)}


def _parts(output: str) -> list[str] | None:
    """JSON fields or spans, each after its name."""
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        value = json.loads(output)
        pairs = value.items() if isinstance(value, dict) else [(span["label"], span["text"]) for span in value]
        return [f"{name}: {v if isinstance(v, str) else to_json(v)}" for name, v in pairs if v is not None]
    return None


def _columns(text: str) -> int:
    return len(text) + sum(east_asian_width(character) in "WF" for character in text)


def _fitted(label: str, text: str, lines: int) -> str:
    """The text beside its label, in at most so many lines. Its own line breaks become slashes."""
    text = plain(" / ".join(filter(None, (" ".join(line.split()) for line in text[:2000].splitlines()))))
    width = (WIDTH - len(label) - 1) // (1 if _columns(text) == len(text) else 2)
    wrapped = [text] if _columns(label + text) <= WIDTH else textwrap.wrap(text, width)
    return label + f"\n{' ' * len(label)}".join(wrapped[:lines]) + "…" * (len(wrapped) > lines)
