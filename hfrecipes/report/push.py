"""Uploads a run's `model/` to the Hub."""

import json
import logging
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import validate_repo_id

from hfrecipes.errors import UserError
from hfrecipes.modeling.private import check_vocabulary, shipped_config, shipped_values
from hfrecipes.report.exports import export_verdict
from hfrecipes.report.rendering import PLACEHOLDER, PRIVATE_DATA, code_block, escape
from hfrecipes.runs.exports import find_export
from hfrecipes.runs.folder import RunFolder

logger = logging.getLogger("hfrecipes")

WAITS = (2, 10, 30)
"""Seconds before each further try."""
_COMMIT = "Upload the tuned model"
"""A later push knows the files of an earlier one by this title."""
_MODEL_FILE = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|adapter_(config\.json|model\.safetensors)|loss\.svg"
    r"|(generation|processor|preprocessor|video_preprocessor|tokenizer)_config\.json"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
    r"|(tokenizer|vocab|target_vocab|added_tokens|special_tokens_map)\.json|(vocab|merges)\.txt"
    r"|(tokenizer|spiece|spm|sentencepiece\.bpe)\.model|(source|target)\.spm"
)
"""What an export can hold, and transformers reads by name."""
_LOGIN = "Run `hf auth login`, or set HF_TOKEN, with a token that can write."


def check_can_push(repo: str) -> None:
    """Find a bad name, a token that may not write there, or an unreachable Hub before training and not after."""
    _check_name_and_token(repo)
    with _explained(repo):
        try:
            account = HfApi().whoami()
        except HfHubHTTPError as error:
            if error.response.status_code == 401:  # A mirror may have no such route.
                raise
            return
    token = account.get("auth", {}).get("accessToken", {})
    if token.get("role") == "read":
        raise UserError(f"Your Hub token can only read. {_LOGIN}")
    roles = {each["name"].lower(): each.get("roleInOrg") for each in account.get("orgs", [])}
    owner = repo.rpartition("/")[0]
    knows_all = "orgs" in account and token.get("role") != "fineGrained"  # That one need not be told of them all.
    is_foreign = owner.lower() not in ("", account["name"].lower(), *roles) and knows_all
    if is_foreign or roles.get(owner.lower()) == "read":
        name = repo.rpartition("/")[2]
        raise UserError(f"Your token may not write to {repo}, which belongs to {owner}. Use {account['name']}/{name}.")
    scopes = token.get("fineGrained", {}).get("scoped")
    if scopes is not None and not any("write" in permission for each in scopes for permission in each["permissions"]):
        raise UserError(f"Your Hub token has no permission to write to any repository. {_LOGIN}")


def push_run(folder: RunFolder, repo: str, *, public: bool, samples: bool = False, exports: Sequence[str] = ()) -> str:
    """Only `model/` and exports go: checkpoints hold pickles, and the rest holds local paths and the user's text."""
    files = files_to_push(folder, exports)
    _check_name_and_token(repo)
    listed = shipped_values(json.loads(shipped_config(folder.model / "config.json")))
    if samples:
        files["README.md"] = _card(folder) + _samples(folder).encode()
        listed.append("The samples, which quote held-out rows")
    if listed:
        logger.info("Of your data, this goes with the weights:")
    for line in listed:
        logger.info(f"  {line}")
    with _explained(repo):
        for wait in WAITS:
            try:
                return _upload(files, repo, public)
            except Exception as error:
                if not _may_pass(error):
                    raise
            logger.warning(f"The upload did not go through. Trying again in {wait} s.")
            time.sleep(wait)
        return _upload(files, repo, public)


def files_to_push(folder: RunFolder, exports: Sequence[str] = ()) -> dict[str, Path | bytes]:
    """Each file or its content, by its path in the repository."""
    folder.read_record()
    places = {"": folder.finished_model()}
    check_vocabulary(folder)
    for export in (find_export(folder, name) for name in exports):
        if export.problems or export.lost_quality:
            logger.warning(export_verdict(export))
        places[f"{export.name}/"] = export.path
    files: dict[str, Path | bytes] = {}
    for prefix, place in places.items():
        for path in sorted(place.rglob("*")):
            name = prefix + path.relative_to(place).as_posix()
            if path.is_file() and not any(part.startswith(".") for part in name.split("/")):
                files[name] = shipped_config(path) if path.name == "config.json" else path
    if "README.md" in files:
        files["README.md"] = _card(folder)
    return files


def _card(folder: RunFolder) -> bytes:
    """A stored run's card may name its data files, in the metadata and in three sentences."""
    record, path = folder.read_record(), folder.model / "README.md"
    card = path.read_text(encoding="utf-8") if path.exists() else ""
    for data in (record.data, record.eval_data, record.test_data, record.mix_data):
        if data and data.kind == "file":
            name = re.escape(escape(data.name))
            card = re.sub(rf"(recipe .* on |rows? of |rows from ){name}(?=[.,]| were)", rf"\1{PRIVATE_DATA}", card)
    if (record.scored_data or record.data).kind == "file":
        card = re.sub(r"(?s)(\n    dataset:\n      name: ).*?(?=\n      type: custom\n)", rf"\1{PRIVATE_DATA}", card)
    return card.encode()


def _upload(files: dict[str, Path | bytes], repo: str, public: bool) -> str:
    """Safe to repeat: the repository may exist, and the Hub skips the files that it has."""
    api, operations = HfApi(), []
    created = api.create_repo(repo, private=not public, exist_ok=True)
    for name, content in files.items():
        if name == "README.md" and isinstance(content, bytes):
            content = content.replace(PLACEHOLDER.encode(), f'name = "{created.repo_id}"'.encode())
        operations.append(CommitOperationAdd(name, content))
    stale = _stale_files(api, created.repo_id, set(files))
    api.create_commit(created.repo_id, [*operations, *map(CommitOperationDelete, stale)], commit_message=_COMMIT)
    return str(created)


def _stale_files(api: HfApi, repo: str, pushed: set[str]) -> list[str]:
    """The files of an earlier model, which transformers would load with this one or in its place."""
    try:
        entries = list(api.list_repo_tree(repo, recursive=True, expand=True))
    except HfHubHTTPError as error:
        if error.response.status_code != 404:  # The answer for a repository with no commit.
            raise
        entries = []
    stale = []
    for entry in entries:
        # The Hub itself edits .gitattributes in a commit that brings a large file of a new kind.
        if not isinstance(entry, RepoFile) or entry.path in pushed or entry.path == ".gitattributes":
            continue
        is_read = bool(_MODEL_FILE.fullmatch(entry.path))
        # A mirror may not tell which commit a file came with.
        if entry.last_commit.title == _COMMIT if entry.last_commit else is_read:
            stale.append(entry.path)
        elif is_read:
            logger.warning(f"{repo} has a {entry.path} that no push put there. It stays, and may change what loads.")
    if stale:
        logger.info(f"Removing an earlier model's {', '.join(stale)} from {repo}. Its history keeps them.")
    return stale


def _samples(folder: RunFolder) -> str:
    blocks = (code_block(f"{each['input']}\n\n{each['output']}", "text") for each in folder.read_lines("samples.jsonl"))
    return "\n## Samples\n\nEach is a held-out input, and what the model wrote.\n\n" + "\n\n".join(blocks) + "\n"


def _may_pass(error: Exception) -> bool:
    if isinstance(error, HfHubHTTPError):
        return error.response.status_code in (408, 429, 500, 502, 503, 504)
    if isinstance(error, json.JSONDecodeError):  # The client reads an error page as JSON before it sees the status.
        return True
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
        said = " ".join(str(error.server_message or "").split())[:300]
        if status in (402, 403) and re.search("storage|quota", said, re.IGNORECASE):
            reason = (
                f"Your storage on the Hub is full ({said}). Delete an old repository, or make this one public at "
                f"{HfApi().endpoint}/{repo}/settings, and push again."
            )
        elif status >= 500:
            reason = f"The Hub is failing (HTTP {status}). Push again in a few minutes."
        else:
            reason = reasons.get(status, f"The Hub refused the upload to {repo} (HTTP {status}): {said}")
        raise UserError(reason) from error
    except OfflineModeIsEnabled as error:
        raise UserError("The Hub cannot be reached in offline mode. Unset HF_HUB_OFFLINE.") from error
    except Exception as error:
        if isinstance(error, ValueError) and "README.md" in str(error):
            said = " ".join(str(error).split())[:300]
            raise UserError(f"The Hub rejected the model card ({said}). Mend the top of model/README.md.") from error
        if isinstance(error, json.JSONDecodeError):
            raise UserError("The Hub answered with an error page. Push again in a few minutes.") from error
        if _is_unreachable(error):
            raise UserError(f"The Hub cannot be reached ({error}). Check the connection and try again.") from error
        raise
