"""Decides which data a command reads: the user's, the recipe's Hub data set, or its sample."""

import dataclasses
import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hfrecipes.api.resolving import ResolvedRecipe
from hfrecipes.data.hub import HubUnreachable
from hfrecipes.data.records import Reading
from hfrecipes.data.spec import Data
from hfrecipes.data.split import limit_rows, mixed_count, split, with_mixed
from hfrecipes.data.stream import RowStream
from hfrecipes.data.table import Table, read_table
from hfrecipes.recipe.catalog import RecipeFile, bundled_folder, find_sample, is_sample
from hfrecipes.runs.record import DataRecord
from hfrecipes.tasks.dataset import preview_rows
from hfrecipes.tasks.objective import objective_of

logger = logging.getLogger("hfrecipes")

VALIDATION_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
TEST_SPLITS = ("test", *VALIDATION_SPLITS[:-1])


@dataclass(frozen=True)
class LoadedData:
    table: Table
    is_sample: bool = False
    location: str | None = None
    stream: RowStream | None = None
    """If it is streamed, `table` is only its first block."""

    @property
    def record(self) -> DataRecord:
        kind = "sample" if self.is_sample else self.table.kind
        return DataRecord(self.table.name, kind, self.table.fingerprint, self.location)


def read_source(data: Any, resolved: ResolvedRecipe) -> LoadedData:
    """Data to train on."""
    spec = resolved.recipe.data
    sample = spec.limit is not None and resolved.reading > 1
    return _read_given(data, resolved.file, spec, dataclasses.replace(resolved.read_as, sample=sample))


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
    location = {"hub": data, "file": table.kind == "file" and str(Path(data).expanduser().absolute())}.get(table.kind)
    return LoadedData(table, location=location, stream=stream)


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
