"""Finds a model's files, and says in a line why they cannot be had."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub import errors as hub_errors

from hfrecipes.clock import downloads_aside
from hfrecipes.errors import UserError
from hfrecipes.runs.folder import RunFolder

ADAPTER_CONFIG = "adapter_config.json"


def locate(name: str) -> str:
    """What to hand to `from_pretrained` for a Hub id, a model folder or a run."""
    path = Path(name).expanduser()
    if RunFolder(path).exists():
        return str(RunFolder(path).finished_model())
    if path.is_dir():
        run = RunFolder(path.resolve().parent)
        if run.exists() and path.resolve() == run.adapter and run.model.is_dir():  # The same weights, merged.
            return str(run.model)
        return str(path)
    if path.is_file():
        raise UserError(f"{name} is a file. Give the model's folder, {path.parent}.")
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) or name.startswith("runs/"):
        raise UserError(f"There is no folder {name}. Give a model folder, a run, or a Hub id such as owner/name.")
    return name


def check_available(location: str, revision: str | None = None) -> str | None:
    """The commit that `revision` stands for on the Hub, or else in the cache. A local folder has none."""
    if Path(location).is_dir():
        if revision:
            raise UserError(f"{location} is a folder, and has no revisions. Leave model.revision out.")
        if not any((Path(location) / name).is_file() for name in ("config.json", ADAPTER_CONFIG)):
            raise UserError(f"{location} has no config.json. Give a folder that `save_pretrained` wrote, or a run.")
        return None
    with explained(location, revision):
        try:
            return fetch_file(location, "config.json", revision).parent.name  # The cache has a folder for each commit.
        except hub_errors.RemoteEntryNotFoundError:
            if adapter := optional_file(location, ADAPTER_CONFIG, revision):
                return adapter.parent.name
            raise
        except hub_errors.RevisionNotFoundError as error:
            raise UserError(
                f"{location} has no revision {revision or 'main'}. Set model.revision to a branch, a tag or a commit "
                f"from https://huggingface.co/{location}/commits, or leave it out."
            ) from error


def optional_file(location: str, filename: str, revision: str | None) -> Path | None:
    """A file that a model's folder or repository may lack."""
    if Path(location).is_dir():
        return path if (path := Path(location) / filename).is_file() else None
    if not isinstance(try_to_load_from_cache(location, filename, revision=revision), str | None):
        return None  # The cache has noted that this commit lacks it.
    try:
        with explained(location, revision):
            return fetch_file(location, filename, revision)
    except UserError:
        return None


def fetch_file(repo: str, filename: str, revision: str | None) -> Path:
    """A small file of a model on the Hub. The cache stands in when the Hub fails."""
    found = try_to_load_from_cache(repo, filename, revision=revision)
    cached = Path(found) if isinstance(found, str) else None
    if cached and cached.parent.name == revision:  # A commit never changes.
        return cached
    try:
        # Unlike a download, this does not spend half a minute on retries.
        commit = get_hf_file_metadata(hf_hub_url(repo, filename, revision=revision), timeout=15).commit_hash
    except (hub_errors.RevisionNotFoundError, hub_errors.RemoteEntryNotFoundError):
        raise
    except Exception:  # The errors of the Hub and of its HTTP library have no base in common.
        if cached:
            return cached
        raise
    if cached and cached.parent.name == commit:
        return cached
    # This also notes the branch's commit in the cache, by which an offline run finds it.
    return Path(hf_hub_download(repo, filename, revision=revision))


@contextmanager
def explained(name: str, revision: str | None = None) -> Iterator[None]:
    """Turn a failure to fetch or read `name` into a `UserError`."""
    try:
        with downloads_aside():
            yield
    except UserError:
        raise
    except Exception as error:
        if message := _explain(name, revision, error):
            raise UserError(message) from error
        raise


def _explain(name: str, revision: str | None, error: BaseException) -> str | None:
    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)

    def caused_by(*kinds: type[BaseException]) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
    first_line = str(error).strip().partition("\n")[0]
    if caused_by(hub_errors.GatedRepoError):
        return f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then run `hf auth login`."
    if "model.safetensors" in first_line:
        return (
            f"{name} has no safetensors weights, and pickles are not loaded. Convert it, or choose another --model. "
            "On the Hub, a pull request often has them converted: set model.revision=refs/pr/NUMBER."
        )
    if 429 in statuses:
        return f"The Hub is limiting your requests for {name}. Wait a few minutes, or run `hf auth login`."
    if failures := [status for status in statuses if status and status >= 500]:
        return f"The Hub is failing (HTTP {failures[0]}), and {name} is not in the cache. Try again in a few minutes."
    if caused_by(hub_errors.RemoteEntryNotFoundError):
        return f"{name} is not a transformers model: a file is missing ({first_line}). Choose another --model."
    if revision and statuses & {403, 404} and not caused_by(hub_errors.RepositoryNotFoundError):  # As mirrors answer.
        return f"The Hub does not serve {name} at revision {revision}. Check the name and model.revision."
    if caused_by(hub_errors.RepositoryNotFoundError) or statuses & {401, 403, 404}:
        return (
            f"{name} is neither a folder here nor a model that the Hub lets you read. "
            "Check the spelling; if it is private, run `hf auth login`."
        )
    offline = caused_by(hub_errors.LocalEntryNotFoundError, hub_errors.OfflineModeIsEnabled, hub_errors.HfHubHTTPError)
    if offline or any(type(cause).__module__.startswith(("httpx", "httpcore")) for cause in causes):
        fix = "Unset HF_HUB_OFFLINE" if constants.HF_HUB_OFFLINE else "Check the connection"
        wanted = f"{name} at revision {revision}" if revision else name
        return f"The Hub cannot be reached, and {wanted} is not in the cache. {fix}, or give a folder with --model."
    if "trust_remote_code" in str(error):
        return f"{name} needs its own code to load. Read that code, and add --trust-remote-code if you trust it."
    if isinstance(error, ImportError):
        return f"{name} needs a package that is not installed: {' '.join(str(error).split())[:200]}"
    if isinstance(error, OSError | ValueError) or type(error).__name__ == "SafetensorError":
        return f"Cannot load {name}: {first_line} Check that its files are whole, or choose another --model."
    return None
