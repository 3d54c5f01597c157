"""Divides a run's data into the rows that it trains on, those that pick its checkpoint, and those that it scores."""

import dataclasses
import itertools
import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from hfrecipes.api.resolving import ResolvedRecipe
from hfrecipes.api.sources import (
    TEST_SPLITS,
    VALIDATION_SPLITS,
    LoadedData,
    read_mix,
    read_source,
    read_whole,
    split_source,
)
from hfrecipes.data.overlap import cells_of, leaked_exchanges, leaked_rows
from hfrecipes.data.split import limit_rows, regrouped, select, size_of
from hfrecipes.data.table import Table
from hfrecipes.errors import UserError
from hfrecipes.recipe.values import Settings
from hfrecipes.runs.writing import Json

logger = logging.getLogger("hfrecipes")

ROWS_TO_SPARE = 20_000
"""With fewer training rows, a preset's `load_best_model_at_end` is not worth the rows that picking would take."""
FEWEST_TO_DIVIDE = 10
"""The same for a preset that names its `metric_for_best_model`, and so depends on picking."""
MOST_TO_PICK = 1000
_ASKS_FOR_BEST = {"load_best_model_at_end", "metric_for_best_model", "greater_is_better"}


@dataclass(frozen=True)
class Division:
    source: LoadedData
    eval_source: LoadedData | None
    test_source: LoadedData | None
    mix_source: LoadedData | None
    train: Table
    mixed: int
    """How many of the last training rows come from `data.mix`."""
    validation: Table | None
    """None where the scored rows give the curve too."""
    scored: Table
    held_out: list[Table]
    """All that was taken out of `source`."""
    leaks: Json
    """What `metrics.json` says of the rows to score that training has too."""
    chosen: Settings


def divide(
    resolved: ResolvedRecipe, training: Settings, data: Any, eval_data: Any, test_data: Any, *, resuming: bool
) -> Division:
    source, spec = read_source(data, resolved), resolved.recipe.data
    eval_source = None if eval_data is None else read_whole(eval_data, resolved, VALIDATION_SPLITS)
    test_source = None if test_data is None else read_whole(test_data, resolved, TEST_SPLITS)
    given = [each.table for each in (eval_source, test_source) if each]
    held_out: list[Table] = []
    if eval_source or (test_source and training["eval_strategy"] == "no"):
        train = limit_rows(source.table, spec.limit, resolved.seed, whole_groups=False)
    else:
        train, *held_out = split_source(source, resolved)
    chosen = {}
    if training.get("load_best_model_at_end") and len(held_out + given) == 1 and resolved.reading > 4:
        if resuming or _can_spare_rows(resolved, train):
            train, picking = _with_rows_to_pick(dataclasses.replace(source, table=train), resolved)
            held_out.insert(0, picking)
        else:
            logger.info("No rows can be spared to pick a checkpoint, so the run keeps its last.")
            chosen["load_best_model_at_end"] = False
    *validation, scored = held_out + given
    mix, with_mix = read_mix(resolved, train)
    # A given file is checked against all of the data, so that runs with other limits score the same rows.
    seen = [source.table, *([mix.table] if mix else [])] if given else [with_mix]
    scored, leaks = _without_leaks(scored, seen + validation, resolved)
    if source.stream and resolved.reading > 4:
        all_leaked = leaks["leaked"] and not leaks["leaked_left_out"]
        source.stream.leave_out_near_duplicates(held_out if all_leaked else [*validation, scored])
    return Division(
        source=source,
        eval_source=eval_source,
        test_source=test_source,
        mix_source=mix,
        train=with_mix,
        mixed=len(with_mix.rows) - len(train.rows),
        validation=validation[0] if validation else None,
        scored=scored,
        held_out=held_out,
        leaks=leaks,
        chosen=chosen,
    )


def _can_spare_rows(resolved: ResolvedRecipe, train: Table) -> bool:
    """Whether training rows are set aside to pick the checkpoint, which the scored rows may not."""
    preset = resolved.recipe.training
    if resolved.settings.keys() & _ASKS_FOR_BEST or preset.get("early_stopping_patience"):
        return True
    if preset.get("metric_for_best_model"):
        return size_of(train) >= FEWEST_TO_DIVIDE
    return resolved.recipe.data.streaming or len(train.rows) >= ROWS_TO_SPARE


def _with_rows_to_pick(train: LoadedData, resolved: ResolvedRecipe) -> tuple[Table, Table]:
    spec, table = resolved.recipe.data, train.table
    if not table.running_text and len(set(cells_of(table, "_group"))) < 2:
        raise UserError(f"{table.name} has no row to spare for picking a checkpoint. Add load_best_model_at_end=false.")
    most = min(spec.eval_limit or MOST_TO_PICK, MOST_TO_PICK)
    return split_source(train, resolved, dataclasses.replace(spec, limit=None, eval_size=0.1, eval_limit=most))


def _without_leaks(scored: Table, seen: list[Table], resolved: ResolvedRecipe) -> tuple[Table, Json]:
    """Leaked rows are left out, unless they are all."""
    spec, is_current = resolved.recipe.data, resolved.reading > 4
    leaked = leaked_rows(seen, scored, spec)
    left_out = bool(is_current and leaked.any() and not leaked.all())
    if left_out:
        scored = select(scored, np.flatnonzero(~leaked))
    counts: Json = {"leaked": int(leaked.sum()), "leaked_left_out": left_out}
    if exchanges := list(itertools.chain(*leaked_exchanges(seen, scored, spec))):
        counts |= {"eval_exchanges": len(exchanges), "leaked_exchanges": sum(exchanges)}
    return regrouped(scored, spec) if is_current else scored, counts
