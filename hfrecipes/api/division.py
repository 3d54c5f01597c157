"""Decides which of a run's rows train, pick the checkpoint and are scored."""

import dataclasses
import itertools
import logging
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hfrecipes.api.request import ResolvedRecipe
from hfrecipes.api.sources import LoadedData, Sources, read_mix
from hfrecipes.data.overlap import leaked_exchanges, leaked_rows
from hfrecipes.data.spec import Data
from hfrecipes.data.split import limit_rows, regrouped, select, size_of, split
from hfrecipes.data.table import Table
from hfrecipes.data.versions import Since
from hfrecipes.errors import UserError
from hfrecipes.evaluate.scores import ScoredOn
from hfrecipes.recipe.settings import Settings
from hfrecipes.runs.writing import Json
from hfrecipes.tasks.dataset import preview_rows
from hfrecipes.tasks.objective import objective_of

logger = logging.getLogger("hfrecipes")

ROWS_TO_SPARE = 20_000
"""With fewer training rows, a preset's `load_best_model_at_end` is not worth the rows that picking would take."""
FEWEST_TO_DIVIDE = 10
"""The same for a preset that names its `metric_for_best_model`, and so depends on picking."""
MOST_TO_PICK = 1000
FAIR_REASONS = ("random", "given")
"""In a sheet of `audit`: a row that it drew at random, or that had its label before the first round."""
_ASKS_FOR_BEST = {"load_best_model_at_end", "metric_for_best_model", "greater_is_better"}


@dataclass(frozen=True, kw_only=True)
class Division(Sources):
    train: Table
    mix_source: LoadedData | None = None
    mixed: int = 0
    """How many of the last training rows come from `data.mix`."""
    validation: Table | None
    """None where the scored rows give the curve too."""
    scored: Table
    held_out: list[Table]
    """All that was taken out of `source`."""
    sampled: list[int] | None = None
    """In cross-validation, the training rows that are also the validation rows."""
    leaks: Json
    """What `metrics.json` says of the rows to score that training has too."""

    @property
    def scored_on(self) -> ScoredOn:
        if self.test_source or self.eval_source:
            return "test_data" if self.test_source else "eval_data"
        if self.is_answered:
            return "teacher"
        return "held_out" if self.sampled is None else "cross_validation"


def divide(sources: Sources, resolved: ResolvedRecipe, training: Settings, *, resuming: bool) -> Division:
    source, spec, chosen = sources.source, resolved.recipe.data, Settings()
    if not len(source.table.rows):
        raise UserError(f"No row of {source.table.name} has a label to tune on. Leave the training settings out.")
    given = [each.table for each in (sources.eval_source, sources.test_source) if each]
    is_random = _is_random(source.table)
    held_out: list[Table] = []
    if sources.eval_source or (sources.test_source and (sources.is_answered or training["eval_strategy"] == "no")):
        train = limit_rows(source.table, spec.limit, resolved.seed, whole_groups=False)
    elif is_random.any() and not is_random.all():
        train, *held_out = (select(source.table, np.flatnonzero(side)) for side in (~is_random, is_random))
        train = limit_rows(train, spec.limit, resolved.seed, whole_groups=False)
    else:
        train, *held_out = split_source(source, resolved)
    picks = training.get("load_best_model_at_end") or resolved.recipe.rejection_sampling
    if picks and len(held_out + given) == 1 and resolved.reading >= Since.UNFLATTERED:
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
    if source.stream and resolved.reading >= Since.UNFLATTERED:
        all_leaked = leaks["leaked"] and not leaks["leaked_left_out"]
        source.stream.leave_out_near_duplicates(held_out if all_leaked else [*validation, scored])
    if sources.is_answered and not given:  # A teacher's rows are never scored.
        validation, scored = [scored], select(scored, np.arange(0))
    return Division(
        **vars(dataclasses.replace(sources, chosen=sources.chosen | chosen)),
        train=with_mix,
        mix_source=mix,
        mixed=len(with_mix.rows) - len(train.rows),
        validation=validation[0] if validation else None,
        scored=scored,
        held_out=held_out,
        leaks=leaks,
    )


def all_to_train(sources: Sources, resolved: ResolvedRecipe) -> Division:
    """For cross-validation, which needs no rows held out. Near-duplicates get one group, and so one fold."""
    spec = resolved.recipe.data
    train = limit_rows(sources.source.table, spec.limit, resolved.seed, whole_groups=False)
    train = regrouped(train, spec) if len(train.rows) else train
    given = [each.table for each in (sources.eval_source, sources.test_source) if each]
    sampled = np.flatnonzero(_is_random(train))
    *validation, scored = given if sources.eval_source else [select(train, sampled), *given]
    leaks: Json = {"leaked": 0, "leaked_left_out": False}
    if given:
        seen = [table for table in (sources.source.table, *validation) if len(table.rows)]
        scored, leaks = _without_leaks(scored, seen, resolved) if seen else (scored, leaks)
    return Division(
        **vars(sources),
        train=train,
        validation=validation[0] if validation else None,
        scored=scored,
        held_out=[],
        sampled=None if sources.eval_source else sampled.tolist(),
        leaks=leaks,
    )


def _is_random(table: Table) -> NDArray[np.bool_]:
    """Which labelled rows stand for all. Those that `audit` chose are the hard ones, and would give too low a score."""
    reasons = list(table.column("_label_reason")) if "_label_reason" in table.rows.column_names else []
    if not any(reasons):
        return np.ones(len(table.rows), bool)
    return np.array([reason in FAIR_REASONS for reason in reasons])


def split_source(source: LoadedData, resolved: ResolvedRecipe, spec: Data | None = None) -> tuple[Table, Table]:
    recipe, seed, reading = resolved.recipe, resolved.seed, resolved.reading
    if source.stream:  # Whole rows, by whose groups the stream then knows them.
        return split(dataclasses.replace(source.table, running_text=False), spec or recipe.data, seed, None, reading)
    labels = objective_of(recipe).classes(preview_rows(source.table, recipe, seed))
    return split(source.table, spec or recipe.data, seed, labels if reading >= Since.FAIR_LABELS else None, reading)


def _can_spare_rows(resolved: ResolvedRecipe, train: Table) -> bool:
    """Whether training rows are set aside to pick the checkpoint, which the scored rows may not."""
    preset = resolved.recipe.training
    if (
        resolved.settings.keys() & _ASKS_FOR_BEST
        or preset.get("early_stopping_patience")
        or resolved.recipe.rejection_sampling
    ):
        return True
    if preset.get("metric_for_best_model"):
        return size_of(train) >= FEWEST_TO_DIVIDE
    return resolved.recipe.data.streaming or len(train.rows) >= ROWS_TO_SPARE


def _with_rows_to_pick(train: LoadedData, resolved: ResolvedRecipe) -> tuple[Table, Table]:
    spec, table = resolved.recipe.data, train.table
    if not table.running_text and len(set(table.column("_group"))) < 2:
        raise UserError(f"{table.name} has no row to spare for picking a checkpoint. Add load_best_model_at_end=false.")
    most = min(spec.eval_limit or MOST_TO_PICK, MOST_TO_PICK)
    return split_source(train, resolved, dataclasses.replace(spec, limit=None, eval_size=0.1, eval_limit=most))


def _without_leaks(scored: Table, seen: list[Table], resolved: ResolvedRecipe) -> tuple[Table, Json]:
    """Leaked rows are left out, unless they are all."""
    spec, is_current = resolved.recipe.data, resolved.reading >= Since.UNFLATTERED
    leaked = leaked_rows(seen, scored, spec)
    left_out = bool(is_current and leaked.any() and not leaked.all())
    if left_out:
        scored = select(scored, np.flatnonzero(~leaked))
    counts: Json = {"leaked": int(leaked.sum()), "leaked_left_out": left_out}
    if exchanges := list(itertools.chain(*leaked_exchanges(seen, scored, spec))):
        counts |= {"eval_exchanges": len(exchanges), "leaked_exchanges": sum(exchanges)}
    return regrouped(scored, spec) if is_current else scored, counts
