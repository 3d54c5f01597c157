"""Uploads a run's `model/` to the Hub."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled
from huggingface_hub.utils import validate_repo_id

from hfrecipes.errors import UserError
from hfrecipes.hub.markdown import PLACEHOLDER, code_block
from hfrecipes.runfolder import RunFolder

logger = logging.getLogger("hfrecipes")

WAITS = (2, 10, 30)
"""Seconds before each further try."""
_LOGIN = "Run `hf auth login`, or set HF_TOKEN, with a token that can write."


def check_can_push(repo: str) -> None:
    """Find a bad name, a missing or rejected token, or an unreachable Hub before training and not after."""
    _check_name_and_token(repo)
    with _explained(repo):
        try:
            HfApi().whoami()
        except HfHubHTTPError as error:
            if error.response.status_code == 401:  # A mirror may have no such route.
                raise


def push_run(folder: RunFolder, repo: str, *, public: bool, samples: bool = False) -> str:
    """Only `model/` goes: checkpoints hold pickles, and the rest holds local paths and the user's text."""
    folder.read_record()
    model = folder.finished_model()
    _check_name_and_token(repo)
    extra = _samples(folder) if samples else ""
    with _explained(repo):
        for wait in WAITS:
            try:
                return _upload(model, repo, public, extra)
            except Exception as error:
                if not _may_pass(error):
                    raise
            logger.warning(f"The upload did not go through. Trying again in {wait} s.")
            time.sleep(wait)
        return _upload(model, repo, public, extra)


def _upload(model: Path, repo: str, public: bool, extra: str) -> str:
    """Safe to repeat: the repository may exist, and the Hub skips the files that it has."""
    api, operations = HfApi(), []
    created = api.create_repo(repo, private=not public, exist_ok=True)
    for path in sorted(path for path in model.rglob("*") if path.is_file() and not path.name.startswith(".")):
        name, content = path.relative_to(model).as_posix(), None
        if name == "README.md":
            card = path.read_text(encoding="utf-8").replace(PLACEHOLDER, f'name = "{created.repo_id}"')
            content = (card + extra).encode()
        operations.append(CommitOperationAdd(name, path if content is None else content))
    api.create_commit(created.repo_id, operations, commit_message="Upload the tuned model")
    return str(created)


def _samples(folder: RunFolder) -> str:
    blocks = (code_block(f"{each['input']}\n\n{each['output']}", "text") for each in folder.read_lines("samples.jsonl"))
    return "\n## Samples\n\nEach is a held-out input, and what the model wrote.\n\n" + "\n\n".join(blocks) + "\n"


def _may_pass(error: Exception) -> bool:
    if isinstance(error, HfHubHTTPError):
        return error.response.status_code in (408, 429, 500, 502, 503, 504)
    return _is_unreachable(error) and not isinstance(error, OfflineModeIsEnabled)


def _is_unreachable(error: Exception) -> bool:
    return type(error).__module__.startswith(("httpx", "httpcore")) or isinstance(error, ConnectionError)


def _check_name_and_token(repo: str) -> None:
    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise UserError(
            f"'{repo}' is not a repository name. Write owner/name, in letters, digits, - _ and ."
        ) from error
    if not get_token():
        raise UserError(f"Pushing needs a Hub token, and there is none. {_LOGIN}")


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except HfHubHTTPError as error:
        status = error.response.status_code
        reasons = {
            401: f"The Hub rejected your token. {_LOGIN}",
            403: f"Your token may not write to {repo}. Use your own name as the owner, and a token that can write.",
            429: "The Hub is limiting your requests. Wait a few minutes and push again.",
        }
        raise UserError(reasons.get(status, f"The Hub answered {status} for {repo}. Push again later.")) from error
    except OfflineModeIsEnabled as error:
        raise UserError("The Hub cannot be reached in offline mode. Unset HF_HUB_OFFLINE.") from error
    except Exception as error:
        if _is_unreachable(error):
            raise UserError(f"The Hub cannot be reached ({error}). Check the connection and try again.") from error
        raise
