"""The two errors that end a command with a message in place of a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Something the user can fix. The message names the place and the fix, and the CLI exits with 2."""


class RunFailed(Exception):
    """Training started and could not finish, as on a non-finite loss. The CLI exits with 1."""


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
