"""Runs as the rows of one table."""

import difflib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hfrecipes.errors import UserError
from hfrecipes.metrics.terms import describe
from hfrecipes.report.summary import tone
from hfrecipes.runs.folder import BASELINES, RunFolder, RunRecord
from hfrecipes.runs.writing import Json

logger = logging.getLogger("hfrecipes")

_DERIVED = ("objective.generation.max_new_tokens", "disable_tqdm", "data.public", "data.sample")


def describe_run(folder: RunFolder) -> Json:
    record, metrics = folder.read_record(), folder.read_metrics()
    return {
        "run": str(folder.path),
        "recipe": record.recipe,
        "status": folder.status(),
        "started": record.started,
        "model": record.settings.get("model.name"),
        "data": record.data.name,
        "overrides": record.overrides,
        "settings": record.settings,
        **{name: metrics.get(name, {}) for name in ("base", "tuned", "verdict", "train")},
        "result": tone(metrics) if "verdict" in metrics else None,
        "scored_rows": folder.read_optional("scores.json").get("fingerprint"),
    }


def find_runs(root: Path) -> list[Json]:
    """Those in the folder, and in a sweep inside it. One that cannot be read is still a row."""
    if not root.is_dir():
        raise UserError(f"There is no folder {root}. Name the one that holds your runs.")
    found = []
    for path in sorted(path.parent for pattern in ("", "*/", "*/*/") for path in root.glob(f"{pattern}run.json")):
        try:
            found.append(describe_run(RunFolder(path)))
        except UserError as error:
            logger.warning(error)
            found.append({"run": str(path), "status": "unreadable"})
    return sorted(found, key=lambda run: run.get("started", ""))


def differing_settings(records: Sequence[RunRecord]) -> dict[str, list[Any]]:
    def flat(record: RunRecord) -> Json:
        sources = {"--data": record.data, "--eval-data": record.eval_data, "--test-data": record.test_data}
        names = {flag: f"{source.name} ({source.fingerprint[:6]})" for flag, source in sources.items() if source}
        return {"recipe": record.recipe, **names, **record.settings}

    each = [flat(record) for record in records]
    columns = {key: [settings.get(key) for settings in each] for key in dict.fromkeys(k for s in each for k in s)}
    return {
        key: values for key, values in columns.items() if key not in _DERIVED and values.count(values[0]) < len(values)
    }


def flat_rows(runs: Sequence[Json], *, every_metric: bool) -> list[Json]:
    """Of the settings, those that someone set and that differ. Of the metrics, all, or those that every run has."""
    asked = dict.fromkeys(
        key for run in runs for key in (run["overrides"] if "overrides" in run else run.get("settings", {}))
    )
    varied = [key for key in asked if len({str(run.get("settings", {}).get(key)) for run in runs}) > 1]
    scored = [run["tuned"] for run in runs if run.get("tuned")]
    names = [
        name
        for name in dict.fromkeys(name for each in scored for name in each)
        if not name.startswith(tuple(BASELINES))
    ]
    if not every_metric:
        names = [name for name in names if describe(name).is_shown and all(name in each for each in scored)][:6]
    return [
        {name: run.get(name) for name in ("run", "recipe", "status")}
        | {key: run.get("settings", {}).get(key) for key in varied}
        | {name: run.get("tuned", {}).get(name) for name in names}
        | {"verdict": run.get("result"), "seconds": run.get("train", {}).get("seconds")}
        | {"scored_rows": (run.get("scored_rows") or "")[:6]}
        for run in runs
    ]


def sorted_runs(runs: Sequence[Json], column: str, *, reverse: bool) -> list[Json]:
    """By any metric, setting or column of the table. Runs that lack it come last."""
    tables = zip(runs, flat_rows(runs, every_metric=True), strict=True)
    rows = [{**run.get("settings", {}), "started": run.get("started"), **flat} for run, flat in tables]
    if runs and not any(column in row for row in rows):
        nearest = difflib.get_close_matches(column, {key for row in rows for key in row}, n=1, cutoff=0)[0]
        raise UserError(f"No run has a column {column} to sort by. Did you mean {nearest}?")
    values = {at: row[column] for at, row in enumerate(rows) if row.get(column) is not None}
    numbers = all(isinstance(value, int | float) for value in values.values())
    order = sorted(values, key=lambda at: values[at] if numbers else str(values[at]), reverse=reverse)
    return [runs[at] for at in order] + [run for at, run in enumerate(runs) if at not in values]
