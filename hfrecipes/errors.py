"""The errors that end a command with a message in place of a traceback."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Something the user can fix. The message names the place and the fix, and the CLI exits with 2."""


class RunFailed(Exception):
    """Training started and could not finish, as on a non-finite loss. The CLI exits with 1."""


def lack_of_room(error: BaseException) -> int | None:
    """The `errno` of a write that found no room. Libraries report it in words of their own."""
    codes = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    if isinstance(error, OSError) and error.errno:
        return error.errno if error.errno in codes else None
    for code in codes:
        if os.strerror(code) in str(error) or str(error) == f"IO_{errno.errorcode[code]}":  # safetensors, lxml
            return code
    if any(sign in str(error) for sign in ("file write failed", "unexpected pos", " requested and ")):  # torch, numpy
        return errno.EFBIG if _limits_file_size() else errno.ENOSPC
    return None


def _limits_file_size() -> bool:
    if sys.platform == "win32":
        return False
    import resource

    return resource.getrlimit(resource.RLIMIT_FSIZE)[0] != resource.RLIM_INFINITY


def fix_for(error_number: int | None) -> str:
    if error_number == errno.EFBIG:
        return "Raise the limit on a file's size (ulimit -f) or use another disk"
    return "Make room" if error_number in (errno.ENOSPC, errno.EDQUOT) else "Check that path and its permissions"


@contextmanager
def writing_to(path: os.PathLike[str] | str) -> Iterator[None]:
    """A lack of room is raised as an `OSError` that names `path`, since a failed write names no file."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if code := lack_of_room(error):
            raise OSError(code, os.strerror(code), os.fspath(path)) from error
        raise


@contextmanager
def users_function(name: str, place: str) -> Iterator[None]:
    """Names the recipe's function that raises, and what it was working on."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or "OutOfMemory" in type(error).__name__:
            raise
        raise UserError(f"The recipe's {name} failed {place}: {type(error).__name__}: {error}") from error


@contextmanager
def own_failure(model: object) -> Iterator[None]:
    """Refuses a model whose own code fails on plain text."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if "OutOfMemory" in type(error).__name__:
            raise
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise UserError(
            f"{type(model).__name__} fails on a few tokens of text ({type(error).__name__}: {cause}). "
            "It needs other inputs or packages than a recipe gives it. Choose another model."
        ) from error
