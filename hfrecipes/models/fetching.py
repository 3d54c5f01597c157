"""Finds a model's files, and says in a line why they cannot be had."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from huggingface_hub import errors as hub_errors

from hfrecipes.errors import UserError
from hfrecipes.runfolder import RunFolder


def locate(name: str) -> str:
    """What to hand to `from_pretrained` for a Hub id, a model folder or a run."""
    path = Path(name).expanduser()
    if RunFolder(path).exists():
        return str(RunFolder(path).finished_model())
    if path.is_dir():
        return str(path)
    if path.is_file():
        raise UserError(f"{name} is a file. Give the model's folder, {path.parent}.")
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) or name.startswith("runs/"):
        raise UserError(f"There is no folder {name}. Give a model folder, a run, or a Hub id such as owner/name.")
    return name


def check_available(location: str) -> None:
    """Ask for the config first: transformers would fold the Hub's answer into a page of text."""
    if not Path(location).is_dir():
        with explained(location):
            if not isinstance(try_to_load_from_cache(location, "config.json"), str):
                # Unlike a download, this does not spend half a minute on retries.
                get_hf_file_metadata(hf_hub_url(location, "config.json"), timeout=15)
    elif not (Path(location) / "config.json").is_file():
        raise UserError(f"{location} has no config.json. Give a folder that `save_pretrained` wrote, or a run.")


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn a failure to fetch or read `name` into a `UserError`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if message := _explain(name, error):
            raise UserError(message) from error
        raise


def _explain(name: str, error: BaseException) -> str | None:
    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)

    def caused_by(*kinds: type[BaseException]) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
    first_line = str(error).strip().partition("\n")[0]
    if caused_by(hub_errors.GatedRepoError):
        return f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then run `hf auth login`."
    if caused_by(hub_errors.RemoteEntryNotFoundError):
        return f"{name} is not a transformers model: a file is missing ({first_line}). Choose another --model."
    if caused_by(hub_errors.RepositoryNotFoundError) or statuses & {401, 403, 404}:
        return (
            f"{name} is neither a folder here nor a model that the Hub lets you read. "
            "Check the spelling; if it is private, run `hf auth login`."
        )
    offline = caused_by(hub_errors.LocalEntryNotFoundError, hub_errors.OfflineModeIsEnabled, hub_errors.HfHubHTTPError)
    if offline or any(type(cause).__module__.startswith(("httpx", "httpcore")) for cause in causes):
        fix = "Unset HF_HUB_OFFLINE" if constants.HF_HUB_OFFLINE else "Check the connection"
        return f"The Hub cannot be reached, and {name} is not in the cache. {fix}, or give a model folder with --model."
    if "trust_remote_code" in str(error):
        return f"{name} needs its own code to load. Read that code, and add --trust-remote-code if you trust it."
    if "model.safetensors" in first_line:
        return f"{name} has no safetensors weights, and pickles are not loaded. Convert it, or choose another --model."
    if isinstance(error, OSError | ValueError) or type(error).__name__ == "SafetensorError":
        return f"Cannot load {name}: {first_line} Check that its files are whole, or choose another --model."
    return None
