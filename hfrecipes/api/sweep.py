"""One run for each combination of settings, each in a process of its own so that none can take the others down."""

import hashlib
import itertools
import json
import logging
import math
import re
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from hfrecipes.errors import UserError
from hfrecipes.evaluate.bootstrap import ExampleScores, pick_best
from hfrecipes.limits import MAX_SWEEP_RUNS
from hfrecipes.metrics.terms import format_value
from hfrecipes.report.listing import describe_run
from hfrecipes.runs.folder import RunFolder
from hfrecipes.runs.writing import Json, to_json, write_atomically

logger = logging.getLogger("hfrecipes")

# A comma is part of these settings' one value.
_WITH_COMMAS = (
    "data.prompt",
    "data.separator",
    "data.list_separator",
    "objective.metrics",
    "lora.targets",
    "model.new_tokens",
)


def choices(key: str, value: str) -> list[str]:
    whole = key in _WITH_COMMAS or value.startswith(("[", "{"))
    return [value] if whole else list(dict.fromkeys(each.strip() for each in value.split(",")))


def sweep(recipe: str, settings: Mapping[str, str], flags: Sequence[str], folder: Path, *, resume: bool) -> list[Json]:
    """A description of each run, as `hfrecipes runs` gives it. `flags` are those of `run`, for all of them."""
    grid = {key: choices(key, value) for key, value in settings.items()}
    varied = [key for key, values in grid.items() if len(values) > 1]
    if not 1 < (size := math.prod(map(len, grid.values()))) <= MAX_SWEEP_RUNS:
        raise UserError(
            f"A sweep takes 2 to {MAX_SWEEP_RUNS:,} combinations, not {size:,}. Write learning_rate=1e-4,3e-4."
        )
    _claim(folder, {"recipe": recipe, "flags": list(flags)}, resume=resume)
    found = []
    for number, values in enumerate(itertools.product(*grid.values()), 1):
        chosen = dict(zip(grid, values, strict=True))
        label = " ".join(f"{key}={chosen[key]}" for key in varied)
        member = RunFolder(folder / _folder_name(label))
        logger.info(f"Run {number} of {size}: {label}")
        words = [recipe, *flags, *(f"{key}={value}" for key, value in chosen.items()), "--output", str(member.path)]
        status = _run([*words, "--resume"] if member.exists() else words)
        if status in (130, 143):
            logger.warning("Stopped. To go on, repeat the command with --resume.")
            raise SystemExit(status)
        unstarted = {"run": str(member.path), "settings": {key: chosen[key] for key in varied}, "tuned": {}}
        described = describe_run(member) if member.exists() else unstarted
        found.append(described | ({"status": "failed"} if status else {}))
    return found


def winner(runs: Sequence[Json]) -> str | None:
    """The best run in a sentence. Its own figure would flatter it, since the scored rows picked it."""
    done = [Path(run["run"]) for run in runs if run["status"] == "done" and run["tuned"]]
    scores = [ExampleScores(**RunFolder(path).read_optional("scores.json")) for path in done]
    picked = pick_best(scores)
    if not picked:
        return None
    best, metric = done[picked[0]], scores[0].ranked_by
    return (
        f"The best is {best}. On rows with no part in that choice, expect {metric} {format_value(metric, picked[1])}."
    )


def _claim(folder: Path, order: Json, *, resume: bool) -> None:
    path = folder / "sweep.json"
    if path.exists() and not resume:
        raise UserError(f"{folder} already holds a sweep. Add --resume to go on with it, or choose another --output.")
    if resume and not (path.exists() and json.loads(path.read_bytes()) == order):
        raise UserError(f"{folder} holds no sweep of that recipe with those options. Repeat them, or drop --resume.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(path, to_json(order))
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another --output.") from error


def _folder_name(label: str) -> str:
    name = re.sub(r"[^\w.=+-]", "_", label)
    exact = name == label.replace(" ", "_") and len(name) <= 100
    return name if exact else f"{name[:90]}-{hashlib.sha256(label.encode()).hexdigest()[:6]}"


def _run(words: list[str]) -> int:
    """Its own summary is left out. A Ctrl-C reaches it from the terminal, and it is given the time to save."""
    command = [sys.executable, "-m", "hfrecipes", "run", *words]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            return process.wait()
        except KeyboardInterrupt:
            process.wait()
            return 130
        except SystemExit:
            process.send_signal(signal.SIGTERM)
            process.wait()
            return 143
