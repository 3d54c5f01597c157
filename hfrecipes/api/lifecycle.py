"""Picks and claims a run's folder, checks that a resumed run is the same run, and keeps its status true."""

import dataclasses
import errno
import logging
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from hfrecipes import ranks
from hfrecipes.api.request import RunRequest, configured, stored_recipe
from hfrecipes.errors import RunFailed, UserError, fix_for, lack_of_room
from hfrecipes.invocation import program, quoted
from hfrecipes.recipe.settings import settings_of
from hfrecipes.report.page import write_report
from hfrecipes.runs.checkpoints import Checkpoint
from hfrecipes.runs.folder import FolderInUse, RunFolder, RunRecord
from hfrecipes.runs.writing import write_atomically

logger = logging.getLogger("hfrecipes")

# These say how long to go on and what to show, so a resumed run may change them.
_LENGTH = ("max_steps", "num_train_epochs")
_CHANGEABLE = (*_LENGTH, "disable_tqdm", "save_total_limit", "report_to")

_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")
_RESERVED_BYTES = 2**18


def choose_folder(request: RunRequest, *, resume: bool = False) -> RunFolder:
    folder = RunFolder(Path(request.output or _default_folder(request.file.name, resume)).expanduser())
    if resume and not folder.exists():
        raise UserError(f"{folder.path} holds no run to resume. Name one with --output, or leave --resume out.")
    if folder.exists() and ranks.is_main() and folder.status() == "running":
        raise UserError(f"Another process is writing {folder.path}. Wait for it, or choose another --output.")
    if not resume and folder.exists():
        raise UserError(
            f"{folder.path} already holds a run. Add --resume to go on with it, or choose another --output."
        )
    if not resume and folder.path.exists() and (not folder.path.is_dir() or any(folder.path.glob("[!.]*"))):
        raise UserError(f"{folder.path} exists and is not an empty folder. Choose another --output.")
    return folder


def _default_folder(name: str, resume: bool) -> Path:
    """runs/NAME, then runs/NAME-2 and so on: the last one to resume, or the one after it."""
    found = (re.fullmatch(rf"{re.escape(name)}(?:-(\d+))?", path.name) for path in Path("runs").glob("*"))
    last = max((int(match[1] or 1) for match in found if match), default=0)
    number = last if resume else last + 1
    return Path("runs", f"{name}-{number}" if number > 1 else name)


def resumed(request: RunRequest, folder: RunFolder) -> RunRequest:
    """The run's own recipe, data and settings, which the request may repeat but not change."""
    record, file, given = folder.read_record(), stored_recipe(folder), request.settings
    if request.file.source != file.source:
        logger.warning(f"The recipe has changed since, so the run goes on with its own copy, {folder.recipe}.")
    stored = record.overrides
    given = {key: value for key, value in given.items() if not _is_same_folder(value, stored.get(key), record)}
    before, after = (settings_of(configured(file, settings)) for settings in (stored, stored | given))
    for key, value in after.items():
        if key not in _CHANGEABLE and before.get(key) != value:
            was = f"{key}={before[key]}" if key in before else f"no {key}"
            raise UserError(f"{folder.path} was started with {was}, not {key}={value}. Keep that, or start a new run.")
    places = {
        name: source.location
        for name in ("data", "eval_data", "test_data")
        if getattr(request, name) is None and (source := getattr(record, name)) and source.fingerprint
    }
    if None in places.values():
        raise UserError(f"{folder.path} was started on rows from Python. Pass them again to resume it.")
    return dataclasses.replace(request, file=file, settings=stored | given, earlier=record, **places)


def _is_same_folder(now: object, then: object, record: RunRecord) -> bool:
    if not (isinstance(now, str) and isinstance(then, str) and record.working_folder):
        return False
    return os.path.isdir(now) and Path(now).resolve() == Path(record.working_folder, then).resolve()  # noqa: PTH112


def has_work_left(folder: RunFolder, record: RunRecord, checkpoint: Checkpoint | None) -> bool:
    """Whether resuming as `record` describes would train at all."""
    stored = folder.read_record()
    _check_same_data(folder, stored, record)
    if stored.status == "done" and all(stored.settings.get(key) == record.settings.get(key) for key in _LENGTH):
        if not (damage := folder.export_damage()):
            logger.info(f"{folder.path} has already finished.")
            return False
        if checkpoint is None:
            raise UserError(f"{folder.model} is damaged ({damage}), and the run kept no checkpoint. Start a new run.")
        logger.warning(f"{folder.model} is damaged ({damage}), so it is exported again.")
    if checkpoint is None:
        if stored.status == "done":
            raise UserError(
                f"{folder.path} has finished and kept no checkpoint. Start a new run with --model {quoted(folder.path)}"
            )
        if stored.settings.get("objective.tune", True) and not folder.dense.path.exists():
            logger.warning(f"{folder.path} has no whole checkpoint, so it starts again from its first step.")
    elif stored.hardware.get("processes") != record.hardware["processes"]:
        processes = stored.hardware.get("processes")
        raise UserError(f"{folder.path} was started with {processes} processes, which set its batch. Use as many.")
    return True


def _check_same_data(folder: RunFolder, stored: RunRecord, record: RunRecord) -> None:
    for flag, before, now in (
        ("--data", stored.data, record.data),
        ("--eval-data", stored.eval_data, record.eval_data),
        ("--test-data", stored.test_data, record.test_data),
        ("data.mix", stored.mix_data, record.mix_data),
        ("--unlabelled", stored.unlabelled_data, record.unlabelled_data),
    ):
        if (before and before.fingerprint) != (now and now.fingerprint):
            was = f"{flag} {before.name}" if before else f"no {flag}"
            raise UserError(f"{folder.path} was started with {was}, and the data differs now. Give the same to resume.")


@contextmanager
def claimed(request: RunRequest, record: RunRecord, resumed: RunFolder | None) -> Iterator[RunFolder]:
    """The run's folder, locked, with its status kept in `run.json` and its report written at the end."""
    with ExitStack() as stack:
        folder = RunFolder(ranks.on_main(lambda: _claim(request, record, resumed, stack).path))
        if not all(ranks.from_all(folder.exists())):
            raise UserError(f"Not every machine can see {folder.path}. Put --output on a file system that they share.")
        try:
            yield folder
        except (KeyboardInterrupt, SystemExit):
            _finish(folder, dataclasses.replace(record, status="stopped"))
            logger.warning(f"Stopped. To go on: {_resume_command(folder)}")
            raise
        except Exception as error:
            explained = _explained(error, folder)
            _finish(folder, dataclasses.replace(record, status="failed", error=_TOKEN.sub("hf_…", str(explained))))
            if explained is error:
                raise
            raise explained from error
        _finish(folder, dataclasses.replace(record, status="done"))


def _claim(request: RunRequest, record: RunRecord, resumed: RunFolder | None, stack: ExitStack) -> RunFolder:
    while True:
        folder = resumed or choose_folder(request)
        try:
            folder.path.mkdir(parents=True, exist_ok=True)
            with ExitStack() as attempt:
                attempt.enter_context(folder.locked())
                if folder.exists() and not resumed:  # Another run has been through since the folder was chosen.
                    continue
                write_atomically(folder.recipe, request.file.source)
                folder.write_record(record)
                # Given up at the end, so that a full disk has room for the status.
                (folder.path / ".reserve").write_bytes(bytes(_RESERVED_BYTES))
                stack.enter_context(attempt.pop_all())
                return folder
        except FolderInUse:
            if resumed or request.output:
                raise
        except OSError as error:
            raise UserError(f"Cannot write to {folder.path}: {error.strerror}. Choose another --output.") from error


def _finish(folder: RunFolder, record: RunRecord) -> None:
    if not ranks.is_main():
        return
    (folder.path / ".reserve").unlink(missing_ok=True)
    try:
        folder.write_record(record)
    except OSError:
        if record.status == "done":  # Otherwise the run's own error says more.
            raise
    try:
        write_report(folder)
    except Exception as error:  # A report is never worth a run.
        logger.warning(f"{folder.report} could not be written ({error}).")


def _resume_command(folder: RunFolder) -> str:
    """The run remembers its settings and where its data is. Its own copy of the recipe is what runs."""
    return f"{program()} run {quoted(folder.recipe)} --output {quoted(folder.path)} --resume"


def _explained(error: Exception, folder: RunFolder) -> Exception:
    kept = folder.checkpoints.all() or folder.dense.checkpoints.all()
    saved = f"The model is whole, in {folder.model}." if folder.model.is_dir() else ""
    saved = saved or (f"Step {kept[-1].step:,} is saved." if kept else "No checkpoint was saved.")
    go_on = f"go on with: {_resume_command(folder)}"
    if code := lack_of_room(error):
        cause = f"A file in {folder.path} is too large" if code == errno.EFBIG else f"The disk of {folder.path} is full"
        return RunFailed(f"{cause}. {saved} {fix_for(code)}, and {go_on}")
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
        fixes = "--lora, activation_checkpointing=true or a lower objective.max_length"
        return RunFailed(f"Out of memory. {saved} Start anew with {fixes}; or free some memory, and {go_on}")
    if folder.model.is_dir() or kept:
        logger.warning(saved if isinstance(error, RunFailed) else f"{saved} Once the cause is gone, {go_on}")
    return error
