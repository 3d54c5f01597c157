"""Streams a data set from the Hugging Face Hub, and finds out within seconds when it cannot."""

import heapq
import random
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from multiprocessing.pool import ThreadPool
from typing import Any

import datasets
import huggingface_hub
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError

from hfrecipes.data.frames import labelled
from hfrecipes.data.records import Part, Record, Request, as_text, counted, listing, numbered
from hfrecipes.errors import UserError

PROBE_SECONDS = 4.0
# How much of a data set is read to draw a sample of it, and from how many places.
SCANNED_ROWS = 1_000_000
SCANNED_CHARACTERS = 250_000_000
MOST_SHARDS = 100


class HubUnreachable(UserError):
    """The Hub's data sets cannot be reached from this machine."""


def read_hub(name: str, request: Request, max_rows: int | None) -> Part:
    """Gives one record more than `max_rows`, by which the caller can tell that the data set has more."""
    address, _, named_split = name.partition("@")
    repo, _, config = address.partition(":")
    revision = _probe(repo)
    with _hub_errors(name):
        splits = datasets.load_dataset(repo, config or None, revision=revision, streaming=True)
        stream = splits[_choose_split(address, list(splits), named_split, request)]
        columns = stream.column_names or list(next(iter(stream), {}))

    def records() -> Iterator[Record]:
        with _hub_errors(name):
            if max_rows is not None and request.reading.sample:
                yield from _sample(stream, name, max_rows, request)
            else:
                rows = islice(_rows(stream), None if max_rows is None else max_rows + 1)
                yield from numbered(f"{name}, row", rows, dict)

    if max_rows is None:
        return Part(name, columns, records)
    kept = list(records())  # Finding their layout takes several looks.
    return Part(name, columns, lambda: iter(kept))


def _rows(stream: Any) -> Iterator[dict[str, Any]]:
    return labelled(stream, stream.features.to_dict() if stream.features else {})


def _choose_split(address: str, splits: list[str], named: str, request: Request) -> str:
    if named:
        if named not in splits:
            raise UserError(f"{address} has no split {named}, only {listing(splits)}.")
        return named
    wanted = request.reading.splits
    found = next((split for split in wanted if split in splits), None)
    if found is None and len(splits) != 1:
        raise UserError(f"{address} has no {wanted[0]} split, only {listing(splits)}. Name one as {address}@SPLIT.")
    if found is None:
        request.warn(f"{address} has no {wanted[0]} split, so its only one is read, {splits[0]}.")
    elif found != "train":
        request.tell(f"{address}: reading its {found} split. Name another as {address}@SPLIT.")
    return found or splits[0]


def _sample(stream: Any, name: str, count: int, request: Request) -> Iterator[Record]:
    """`count` rows at random in their own order, and then one more. A data set may well be sorted by its label."""
    rng, shards = random.Random(0), min(stream.num_shards, MOST_SHARDS)
    kept: list[tuple[float, int, Record]] = []
    seen, characters, whole = 0, 0, True
    for index in range(shards):
        shard, share = stream.shard(shards, index, contiguous=True), (index + 1) / shards
        for number, cells in enumerate(_rows(shard), 1):
            if seen > share * count and (seen >= share * SCANNED_ROWS or characters >= share * SCANNED_CHARACTERS):
                whole = False
                break
            seen, characters = seen + 1, characters + sum(len(as_text(cell)) for cell in cells.values())
            place = f"{name}, row {seen}" if whole else f"{name}, shard {index + 1} of {shards}, row {number}"
            heapq.heappush(kept, (rng.random(), seen, Record(cells, place)))
            if len(kept) > count + 1:
                heapq.heappop(kept)
    if not whole:
        request.warn(
            f"{name} is large, so data.limit samples the {seen:,} rows at the start of its {counted(shards, 'shard')}. "
            "If it is sorted, download it and give the files."
        )
    spare = [heapq.heappop(kept)] if len(kept) > count else []
    for *_, record in sorted(kept, key=lambda each: each[1]) + spare:
        yield record


def _commit(repo: str) -> str:
    api = huggingface_hub.HfApi()
    try:
        return str(api.dataset_info(repo, timeout=PROBE_SECONDS, expand=["sha"]).sha)
    except GatedRepoError:
        raise
    except RepositoryNotFoundError:
        # A mirror that serves only models says "not found" of every data set, and cannot list any.
        try:
            next(iter(api.list_datasets(limit=1)))
        except (HfHubHTTPError, StopIteration):
            raise ConnectionError from None
        raise


def _probe(repo: str) -> str:
    """The data set's commit. It is asked for once, because `datasets` would retry for minutes."""
    try:
        with ThreadPool(1) as pool:  # A thread bounds the name lookup too, which no timeout does.
            return pool.apply_async(_commit, [repo]).get(PROBE_SECONDS)
    except GatedRepoError:
        raise UserError(f"{repo} is gated. Ask for access on its Hub page, then run `hf auth login`.") from None
    except RepositoryNotFoundError:
        raise UserError(
            f"{repo} is neither a local file or folder nor a data set on the Hub. "
            "Check the spelling; for a private one, run `hf auth login`."
        ) from None
    except Exception as error:
        reason = f"HTTP {error.response.status_code}" if isinstance(error, HfHubHTTPError) else type(error).__name__
    if reason == "HTTP 429":
        raise HubUnreachable(
            f"The Hub is limiting your requests for {repo}. Wait a few minutes, or give a file with --data."
        )
    raise HubUnreachable(
        f"{repo} is not a local file or folder, and the Hub's data sets cannot be reached ({reason}). "
        "Check the connection, or give a file with --data."
    )


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # `datasets` passes on the errors of every parser and HTTP library below it.
        detail = " ".join(str(error).partition("Example of usage")[0].split())[:300] or type(error).__name__
        if isinstance(error, ConnectionError | TimeoutError) or type(error).__module__.startswith("http"):
            raise HubUnreachable(f"The connection to the Hub failed while reading {name}: {detail}") from error
        fix = f"\nName one as {re.split('[:@]', name)[0]}:CONFIG." if "config" in detail.lower() else ""
        raise UserError(f"{name} cannot be read from the Hub: {detail}{fix}") from error
