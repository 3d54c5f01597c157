"""Reads data whose cells already have types: Parquet, `datasets`, pandas, and lists of dicts."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hfrecipes.data.json_files import keyed_part
from hfrecipes.data.records import File, Part, Request, Unusable, listing, numbered
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError

MEMORY_NAME = "in-memory rows"
_BATCH_ROWS = 256


def labelled(rows: Iterable[Row], features: Mapping[str, Any]) -> Iterator[Row]:
    """Rows with each class number replaced by its name. The number -1 means that the label is withheld.

    `features` are as `datasets` saves them. A list's kind is that of its items.
    """
    kinds = {key: kind.get("feature", kind) for key, kind in features.items() if isinstance(kind, dict)}
    classes = {key: kind["names"] for key, kind in kinds.items() if "_type" in kind and kind["_type"] == "ClassLabel"}
    for row in rows:
        yield row | {key: _class_name(row[key], names) for key, names in classes.items() if key in row}


def _class_name(value: Any, names: list[str]) -> Any:
    if isinstance(value, list):
        return [_class_name(each, names) for each in value]
    if isinstance(value, int):
        return names[value] if 0 <= value < len(names) else None
    return value


def _arrow_part(name: str, columns: list[str], batches: Callable[[], Iterable[Any]], features: Row) -> Part:
    def rows() -> Iterator[Row]:
        return labelled((row for batch in batches() for row in batch.to_pylist()), features)

    return Part(name, columns, lambda: numbered(f"{name}, row", rows(), dict))


def read_parquet(file: File) -> Part:
    def batches() -> Iterator[pa.RecordBatch]:
        with _opened(file) as parquet:
            yield from parquet.iter_batches(_BATCH_ROWS)

    with _opened(file) as parquet:
        schema = parquet.schema_arrow
    features = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    return _arrow_part(file.name, schema.names, batches, features)


@contextmanager
def _opened(file: File) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(file.path, buffer_size=1 << 20, pre_buffer=False) as parquet:
            yield parquet
    except (pa.ArrowException, OSError):
        raise UserError(f"{file.name} is not a readable Parquet file. Download or save it again.") from None


def read_saved_dataset(folder: Path, name: str, request: Request) -> Part:
    import datasets

    try:
        saved = datasets.load_from_disk(str(folder))
    except (OSError, ValueError, KeyError, pa.ArrowException):
        raise UserError(f"{name} is an incomplete `save_to_disk` folder. Save the data set again.") from None
    return read_dataset(saved, name, request)


def read_dataset(dataset: Any, name: str, request: Request) -> Part:
    if isinstance(dataset, dict):
        if "train" not in dataset and len(dataset) != 1:
            raise UserError(f"{name} has no train split, only {listing(dataset)}. Give one of those on its own.")
        split = "train" if "train" in dataset else next(iter(dataset))
        request.tell(f"{name}: reading the split {split}.")
        dataset = dataset[split]
    batches = partial(dataset.with_format("arrow").iter, _BATCH_ROWS)
    return _arrow_part(name, dataset.column_names, batches, dataset.features.to_dict())


def read_memory(source: Any, request: Request) -> Part:
    import datasets

    if isinstance(source, datasets.Dataset | datasets.DatasetDict):
        return read_dataset(source, MEMORY_NAME, request)
    if hasattr(source, "itertuples"):
        if source.columns.map(str).has_duplicates:
            raise UserError(f"The frame has several columns of the same name: {listing(source.columns)}. Rename them.")
        source = source.to_dict("records")
    if not isinstance(source, Sequence) or isinstance(source, bytes):
        raise UserError(
            f"The data is of type {type(source).__name__}. "
            "Give a path, a Hub id, a datasets.Dataset, a pandas frame or a list of dicts."
        )

    def cells_of(item: object) -> Row:
        if isinstance(item, Mapping):
            return python_cells(item)
        if isinstance(item, str) and len(request.needed) == 1:
            return {request.main_column: item}
        raise Unusable(f"it is of type {type(item).__name__}, not a dict")

    return keyed_part(MEMORY_NAME, lambda: numbered(f"{MEMORY_NAME}, row", source, cells_of))


def python_cells(cells: Mapping[Any, Any]) -> Row:
    return {str(key): _python_value(value) for key, value in cells.items()}


def _python_value(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return None if type(value).__name__ in ("NAType", "NaTType") else value  # pandas' missing values.
