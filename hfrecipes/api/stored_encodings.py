"""Finds what encoding a run of reading version 4 or earlier took each file for. Only its fingerprints record that."""

import dataclasses
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from hfrecipes.api.request import ResolvedRecipe, RunRequest
from hfrecipes.api.sources import LoadedData, read_source, read_whole
from hfrecipes.data.decoding import has_code_page
from hfrecipes.data.records import Request
from hfrecipes.data.sources import locate
from hfrecipes.data.table import read_table
from hfrecipes.data.versions import Since, earlier_encodings
from hfrecipes.errors import UserError

logger = logging.getLogger("hfrecipes")


def with_stored_encodings(request: RunRequest) -> ResolvedRecipe:
    resolved, record = request.resolved(), request.earlier
    if not record or record.reading >= Since.DETECTED_ENCODING:
        return resolved
    read_scored = partial(read_whole, splits=("train",))
    for stored, data, read in (
        (record.data, request.data, read_source),
        (record.eval_data, request.eval_data, read_scored),
        (record.test_data, request.test_data, read_scored),
        (record.mix_data, resolved.recipe.data.mix, _read_mixed),
    ):
        if stored and stored.kind == "file":
            resolved = _reproducing(stored.fingerprint, data, read, resolved)
    return resolved


def _read_mixed(data: Any, resolved: ResolvedRecipe) -> LoadedData:
    return LoadedData(read_table(data, resolved.file.recipe.data, reading=resolved.read_as))


def _reproducing(
    fingerprint: str, data: Any, read: Callable[[Any, ResolvedRecipe], LoadedData], resolved: ResolvedRecipe
) -> ResolvedRecipe:
    """Unchanged where no encoding gives the fingerprint, which is then refused as other data."""

    def matches(candidate: ResolvedRecipe) -> bool:
        with suppress(UserError):
            return read(data, candidate).table.fingerprint == fingerprint
        return False

    files = list(filter(has_code_page, locate(data, Request(resolved.recipe.data, for_inputs=True, quiet=True)).files))
    if not files or matches(resolved):
        return resolved
    for encoding in earlier_encodings(resolved.reading):
        encodings = {**resolved.encodings, **{file.path: encoding for file in files}}
        candidate = dataclasses.replace(resolved, encodings=encodings)
        if matches(candidate):
            logger.warning(
                f"The run began with {files[0].name} read as {encoding}, so it goes on with that instead. "
                "That may have garbled its text: check held_out.jsonl, and if so start a new run."
            )
            return candidate
    return resolved
