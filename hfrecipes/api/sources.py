"""Decides which data a command reads, and which of its rows train, pick the checkpoint and are scored."""

import dataclasses
import itertools
import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import concatenate_datasets

from hfrecipes.api.request import ResolvedRecipe
from hfrecipes.data.declared import with_declared_labels
from hfrecipes.data.hub import HubUnreachable
from hfrecipes.data.overlap import cells_of, leaked_exchanges, leaked_rows
from hfrecipes.data.records import Reading, counted
from hfrecipes.data.spec import Data
from hfrecipes.data.split import limit_rows, mixed_count, regrouped, select, size_of, split, with_mixed
from hfrecipes.data.store import digest
from hfrecipes.data.stream import RowStream
from hfrecipes.data.table import Table, read_table
from hfrecipes.errors import UserError
from hfrecipes.recipe.catalog import RecipeFile, bundled_folder, find_sample, is_sample
from hfrecipes.recipe.settings import Settings
from hfrecipes.runs.folder import DataRecord
from hfrecipes.runs.writing import Json
from hfrecipes.tasks.dataset import preview_rows
from hfrecipes.tasks.objective import objective_of

logger = logging.getLogger("hfrecipes")

VALIDATION_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
TEST_SPLITS = ("test", *VALIDATION_SPLITS[:-1])

ROWS_TO_SPARE = 20_000
"""With fewer training rows, a preset's `load_best_model_at_end` is not worth the rows that picking would take."""
FEWEST_TO_DIVIDE = 10
"""The same for a preset that names its `metric_for_best_model`, and so depends on picking."""
MOST_TO_PICK = 1000
_ASKS_FOR_BEST = {"load_best_model_at_end", "metric_for_best_model", "greater_is_better"}


@dataclass(frozen=True)
class LoadedData:
    table: Table
    is_sample: bool = False
    location: str | None = None
    stream: RowStream | None = None
    """If it is streamed, `table` is only its first block."""
    unlabelled: Table | None = None
    """The inputs of a classifier's rows whose label is empty. They are not in `table`."""

    @property
    def record(self) -> DataRecord:
        kind = "sample" if self.is_sample else self.table.kind
        return DataRecord(self.table.name, kind, self.table.fingerprint, self.location)


def read_source(data: Any, resolved: ResolvedRecipe) -> LoadedData:
    """Data to train on."""
    spec = resolved.recipe.data
    sample = spec.limit is not None and resolved.reading > 1
    keeps_unlabelled = resolved.reading > 4 and "label" in spec.required and not spec.streaming
    reading = dataclasses.replace(resolved.read_as, sample=sample, keeps_unlabelled=keeps_unlabelled)
    source = _read_given(data, resolved.file, spec, reading)
    return _with_unlabelled_apart(source, spec) if keeps_unlabelled else source


def _with_unlabelled_apart(source: LoadedData, spec: Data) -> LoadedData:
    table = source.table
    if "label" not in table.rows.column_names:
        rows = table.rows.add_column("label", pa.nulls(len(table.rows), pa.string()))
        table = dataclasses.replace(table, rows=rows)
    is_empty = table.rows.with_format("arrow")["label"].is_null().to_numpy(zero_copy_only=False)
    if not is_empty.any():
        return source
    logger.info(f"{table.name}: {counted(int(is_empty.sum()), 'row')} of {len(is_empty):,} with no label.")
    unlabelled = _inputs_of(select(table, np.flatnonzero(is_empty)), spec)
    return dataclasses.replace(source, table=select(table, np.flatnonzero(~is_empty)), unlabelled=unlabelled)


def read_unlabelled(resolved: ResolvedRecipe) -> LoadedData | None:
    """The inputs of `data.unlabelled`. The user's reading settings describe their own file."""
    spec = resolved.recipe.data
    if not spec.unlabelled:
        return None
    plain = dataclasses.replace(spec, encoding=None, separator=None, sheet=None, quoted=None, cut_at=None)
    table = read_table(spec.unlabelled, plain, max_rows=spec.hub_rows, reading=resolved.read_as, for_inputs=True)
    return LoadedData(_inputs_of(table, spec), location=_location(spec.unlabelled, table))


def _inputs_of(table: Table, spec: Data) -> Table:
    inputs = {*spec.input_columns, "prompt", "_place", "_group"}
    rows = table.rows.select_columns([name for name in table.rows.column_names if name in inputs])
    return dataclasses.replace(table, rows=rows)


def _read_given(data: Any, file: RecipeFile, spec: Data, reading: Reading) -> LoadedData:
    """Data that the user gave is never replaced by the sample."""
    if data is None and spec.hub:
        try:
            return _read(spec.hub, spec, reading)
        except HubUnreachable:
            logger.warning(f"The Hub's data set {spec.hub} cannot be reached, so the recipe's sample is used.")
    if data is None or is_sample(data):
        # The user's reading settings describe their own file.
        plain = dataclasses.replace(spec, encoding=None, separator=None, sheet=None)
        name = data or "sample"
        if reading.version > 4:  # With the user's data.sample.
            file = dataclasses.replace(file, recipe=dataclasses.replace(file.recipe, data=spec))
        return dataclasses.replace(_read(find_sample(file, name), plain, reading), is_sample=True, location=name)
    return _read(data, spec, reading)


def _read(data: Any, spec: Data, reading: Reading) -> LoadedData:
    stream = RowStream(data, spec, reading) if spec.streaming else None
    table = stream.head() if stream else read_table(data, spec, max_rows=_rows_to_stream(spec), reading=reading)
    return LoadedData(table, location=_location(data, table), stream=stream)


def _location(data: Any, table: Table) -> str | None:
    if table.kind == "file":
        return str(Path(data).expanduser().absolute())
    return data if table.kind == "hub" else None


def _rows_to_stream(spec: Data) -> int | None:
    if spec.limit is None:
        return spec.hub_rows
    held_out = spec.eval_size if spec.eval_size >= 1 else spec.limit * spec.eval_size / (1 - spec.eval_size)
    return spec.limit + math.ceil(min(held_out, spec.eval_limit or held_out))


def read_whole(data: Any, resolved: ResolvedRecipe, splits: tuple[str, ...]) -> LoadedData:
    """Data to score all of. Of a Hub data set, that is the first of `splits` that it has."""
    spec = dataclasses.replace(resolved.recipe.data, limit=None, group_by=None, streaming=False)
    reading = dataclasses.replace(resolved.read_as, splits=splits) if resolved.reading > 1 else resolved.read_as
    source = _read_given(data, resolved.file, spec, reading)
    return dataclasses.replace(source, table=within_eval_limit(source.table, resolved))


def within_eval_limit(table: Table, resolved: ResolvedRecipe) -> Table:
    """A recipe's own `eval_limit` is for what it holds out. Only the user's applies to rows that they chose."""
    limit = resolved.recipe.data.eval_limit if "data.eval_limit" in resolved.settings else None
    return limit_rows(table, limit, resolved.seed, whole_groups=True)


def read_mix(resolved: ResolvedRecipe, train: Table) -> tuple[LoadedData | None, Table]:
    """The general rows, and the training rows with them. The user's reading settings describe their own file."""
    spec = resolved.recipe.data
    if not spec.mix:
        return None, train
    count = mixed_count(train, spec.mix_share)
    plain = dataclasses.replace(resolved.file.recipe.data, limit=count)
    if spec.mix == "sample":
        table = read_table(bundled_folder() / "samples" / "everyday.jsonl", plain, reading=resolved.read_as)
        source = LoadedData(table, is_sample=True, location="sample")
    else:
        source = _read(spec.mix, plain, dataclasses.replace(resolved.read_as, sample=True))
    return source, with_mixed(train, source.table, count, resolved.seed)


def split_source(source: LoadedData, resolved: ResolvedRecipe, spec: Data | None = None) -> tuple[Table, Table]:
    recipe, seed, reading = resolved.recipe, resolved.seed, resolved.reading
    if source.stream:  # Whole rows, by whose groups the stream then knows them.
        return split(dataclasses.replace(source.table, running_text=False), spec or recipe.data, seed, None, reading)
    labels = objective_of(recipe).classes(preview_rows(source.table, recipe, seed))
    return split(source.table, spec or recipe.data, seed, labels if reading > 2 else None, reading)


@dataclass(frozen=True)
class Division:
    source: LoadedData
    eval_source: LoadedData | None
    test_source: LoadedData | None
    mix_source: LoadedData | None
    unlabelled_source: LoadedData | None
    unlabelled: Table | None
    """The inputs of `source` that have no label, and then those of `unlabelled_source`."""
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
    chosen: Settings = {}
    spec = with_declared_labels(resolved.recipe.data)
    if spec.declared_labels:
        chosen["data.declared_labels"] = spec.declared_labels
    source, unlabelled_source = read_source(data, resolved), read_unlabelled(resolved)
    eval_source = None if eval_data is None else read_whole(eval_data, resolved, VALIDATION_SPLITS)
    test_source = None if test_data is None else read_whole(test_data, resolved, TEST_SPLITS)
    given = [each.table for each in (eval_source, test_source) if each]
    held_out: list[Table] = []
    if eval_source or (test_source and training["eval_strategy"] == "no"):
        train = limit_rows(source.table, spec.limit, resolved.seed, whole_groups=False)
    else:
        train, *held_out = split_source(source, resolved)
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
        unlabelled_source=unlabelled_source,
        unlabelled=_joined(source.unlabelled, unlabelled_source.table if unlabelled_source else None),
        train=with_mix,
        mixed=len(with_mix.rows) - len(train.rows),
        validation=validation[0] if validation else None,
        scored=scored,
        held_out=held_out,
        leaks=leaks,
        chosen=chosen,
    )


def _joined(first: Table | None, second: Table | None) -> Table | None:
    if first is None or second is None:
        return first or second
    rows = concatenate_datasets([first.rows, second.rows])
    return dataclasses.replace(first, rows=rows, fingerprint=digest(first.fingerprint, second.fingerprint))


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
