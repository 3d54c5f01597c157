"""Decides which data a command reads."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import concatenate_datasets

from hfrecipes.api.request import ResolvedRecipe
from hfrecipes.data.declared import declared_labels, with_declared_labels
from hfrecipes.data.hub import HubUnreachable
from hfrecipes.data.records import Reading, counted
from hfrecipes.data.spec import Data, Row
from hfrecipes.data.split import limit_rows, mixed_count, select, with_mixed
from hfrecipes.data.store import digest
from hfrecipes.data.stream import RowStream
from hfrecipes.data.table import Table, read_table
from hfrecipes.data.versions import Since
from hfrecipes.errors import UserError
from hfrecipes.recipe.catalog import RecipeFile, bundled_folder, find_sample, is_sample
from hfrecipes.recipe.settings import Settings
from hfrecipes.runs.folder import DataRecord
from hfrecipes.tasks.dataset import preview_rows

logger = logging.getLogger("hfrecipes")

VALIDATION_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
SURVEYED_INPUTS = 2000
"""Enough unlabelled rows to tell their language and their lengths, and that they outnumber a few labelled ones."""
TEST_SPLITS = ("test", *VALIDATION_SPLITS[:-1])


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
    sample = spec.limit is not None and resolved.reading >= Since.HUB_SPLITS
    keeps_unlabelled = resolved.reading >= Since.UNLABELLED_ROWS and "label" in spec.required and not spec.streaming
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
        if reading.version >= Since.UNLABELLED_ROWS:  # With the user's data.sample.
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
    reading = resolved.read_as
    if resolved.reading >= Since.HUB_SPLITS:
        reading = dataclasses.replace(reading, splits=splits)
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


@dataclass(frozen=True, kw_only=True)
class Sources:
    """All the data that a run was given, but for `data.mix`."""

    source: LoadedData
    eval_source: LoadedData | None
    test_source: LoadedData | None
    unlabelled_source: LoadedData | None
    chosen: Settings
    """What the run has to keep with its settings."""
    is_answered: bool = False
    """Whether the rows of `source` are the unlabelled ones, with a teacher's answers."""

    @property
    def unlabelled(self) -> Table | None:
        """The inputs of `source` that have no label, and then those of `unlabelled_source`."""
        if self.is_answered:
            return None
        first, second = self.source.unlabelled, self.unlabelled_source.table if self.unlabelled_source else None
        if first is None or second is None:
            return first or second
        rows = concatenate_datasets([first.rows, second.rows])
        return dataclasses.replace(first, rows=rows, fingerprint=digest(first.fingerprint, second.fingerprint))


def read_sources(resolved: ResolvedRecipe, data: Any, eval_data: Any, test_data: Any) -> Sources:
    declared = with_declared_labels(resolved.recipe.data).declared_labels
    unlabelled, is_taught = read_unlabelled(resolved), resolved.recipe.teacher and resolved.recipe.teacher.name
    if data is None and unlabelled and is_taught:  # The sample is no part of it, and a resumed run finds no --data.
        no_rows = dataclasses.replace(select(unlabelled.table, np.arange(0)), fingerprint="")
        source = dataclasses.replace(unlabelled, table=no_rows)
    else:
        source = read_source(data, resolved)
    chosen = source.table.chosen | ({"data.declared_labels": declared} if declared else {})
    resolved = resolved.with_settings(chosen)
    sources = Sources(
        source=source,
        eval_source=None if eval_data is None else read_whole(eval_data, resolved, VALIDATION_SPLITS),
        test_source=None if test_data is None else read_whole(test_data, resolved, TEST_SPLITS),
        unlabelled_source=unlabelled,
        chosen=chosen,
    )
    if not (declared or is_taught or len(sources.source.table.rows)):
        raise UserError(f"No row of {sources.source.table.name} has a label. Name the labels with --labels a,b,c.")
    return sources


def rows_and_labels(labelled: Table, unlabelled: Table | None, resolved: ResolvedRecipe) -> Iterator[Row]:
    """The mapped rows, with None for a missing label. Each declared label then stands alone, with no text."""
    recipe, seed = resolved.recipe, resolved.seed
    yield from preview_rows(labelled, recipe, seed)
    if unlabelled:
        inputs = itertools.islice(preview_rows(unlabelled, recipe, seed), SURVEYED_INPUTS)
        yield from (row | {"label": None} for row in inputs)
    if "label" in recipe.data.columns:
        yield from ({"label": label.name} for label in declared_labels(recipe.data))
