"""Claims a run's folder, and keeps its status true however the run ends."""

import dataclasses
import errno
import logging
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from hfrecipes import ranks
from hfrecipes.api.folders import choose_folder
from hfrecipes.api.request import RunRequest
from hfrecipes.errors import RunFailed, UserError, fix_for, lack_of_room
from hfrecipes.invocation import program, quoted
from hfrecipes.report.page import write_report
from hfrecipes.runs.folder import FolderInUse, RunFolder
from hfrecipes.runs.record import RunRecord
from hfrecipes.runs.writing import write_atomically

logger = logging.getLogger("hfrecipes")

_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")
_RESERVED_BYTES = 2**18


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
            logger.warning(f"Stopped. To go on: {_resume_command(folder, record)}")
            raise
        except Exception as error:
            explained = _explained(error, folder, record)
            _finish(folder, dataclasses.replace(record, status="failed", error=_TOKEN.sub("hf_…", str(explained))))
            if explained is error:
                raise
            raise explained from error
        _finish(folder, dataclasses.replace(record, status="done"))


def _claim(request: RunRequest, record: RunRecord, resumed: RunFolder | None, stack: ExitStack) -> RunFolder:
    while True:
        folder = resumed or choose_folder(request.output, request.file.name, resume=False)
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


def _resume_command(folder: RunFolder, record: RunRecord) -> str:
    """The run remembers its settings and where its data is. Its own copy of the recipe is what runs."""
    return f"{program()} run {quoted(folder.recipe)} --output {quoted(folder.path)} --resume"


def _explained(error: Exception, folder: RunFolder, record: RunRecord) -> Exception:
    kept = folder.checkpoints.all() or folder.dense.checkpoints.all()
    saved = f"The model is whole, in {folder.model}." if folder.model.is_dir() else ""
    saved = saved or (f"Step {kept[-1].step:,} is saved." if kept else "No checkpoint was saved.")
    go_on = f"go on with: {_resume_command(folder, record)}"
    if code := lack_of_room(error):
        cause = f"A file in {folder.path} is too large" if code == errno.EFBIG else f"The disk of {folder.path} is full"
        return RunFailed(f"{cause}. {saved} {fix_for(code)}, and {go_on}")
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
        fixes = "--lora, activation_checkpointing=true or a lower objective.max_length"
        return RunFailed(f"Out of memory. {saved} Start anew with {fixes}; or free some memory, and {go_on}")
    if folder.model.is_dir() or kept:
        logger.warning(saved if isinstance(error, RunFailed) else f"{saved} Once the cause is gone, {go_on}")
    return error
