"""Streams a data set from the Hugging Face Hub, and finds out within seconds when it cannot."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

import datasets
import huggingface_hub
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError

from hfrecipes.data.frames import labelled
from hfrecipes.data.records import Part, Record, Request, listing
from hfrecipes.errors import UserError

PROBE_SECONDS = 4.0


class HubUnreachable(UserError):
    """The Hub's data sets cannot be reached from this machine."""


def read_hub(name: str, request: Request, max_rows: int | None) -> Part:
    """Gives one record more than `max_rows`, by which the caller can tell that the stream went on."""
    repo, _, config = name.partition(":")
    revision = _probe(repo)
    with _hub_errors(name):
        splits = datasets.load_dataset(repo, config or None, revision=revision, streaming=True)
        if "train" not in splits and len(splits) != 1:
            raise UserError(f"{name} has no train split, only {listing(splits)}. Save one to a file and give that.")
        split = "train" if "train" in splits else next(iter(splits))
        stream = splits[split]
        columns = stream.column_names or list(next(iter(stream), {}))
    if split != "train":
        request.tell(f"{name}: reading its only split, {split}.")

    def records() -> Iterator[Record]:
        with _hub_errors(name):
            rows = islice(labelled(stream, stream.features), None if max_rows is None else max_rows + 1)
            for number, cells in enumerate(rows, 1):
                yield Record(cells, f"{name}, row {number}")

    return Part(name, columns, records)


def _commit(repo: str) -> str:
    api = huggingface_hub.HfApi()
    try:
        return str(api.dataset_info(repo, timeout=PROBE_SECONDS, expand=["sha"]).sha)
    except GatedRepoError:
        raise
    except RepositoryNotFoundError:
        # A mirror that serves only models says "not found" of every data set, and cannot list any.
        try:
            listed = list(api.list_datasets(limit=1))
        except HfHubHTTPError:
            listed = []
        if not listed:
            raise ConnectionError from None
        raise


def _probe(repo: str) -> str:
    """The data set's commit. It is asked for once, because `datasets` would retry for minutes."""
    outcome: list[str | Exception] = []

    def ask() -> None:
        try:
            outcome.append(_commit(repo))
        except Exception as error:
            outcome.append(error)

    # A thread bounds the name lookup too, which no timeout does.
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(PROBE_SECONDS)
    answer = outcome[0] if outcome else TimeoutError()
    if not isinstance(answer, Exception):
        return answer
    if isinstance(answer, GatedRepoError):
        raise UserError(f"{repo} is gated. Ask for access on its Hub page, then run `hf auth login`.")
    if isinstance(answer, RepositoryNotFoundError):
        raise UserError(
            f"{repo} is neither a local file or folder nor a data set on the Hub. "
            "Check the spelling; for a private one, run `hf auth login`."
        )
    reason = f"HTTP {answer.response.status_code}" if isinstance(answer, HfHubHTTPError) else type(answer).__name__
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
        fix = f"\nName one as {name.partition(':')[0]}:CONFIG." if "config" in detail.lower() else ""
        raise UserError(f"{name} cannot be read from the Hub: {detail}{fix}") from error
