"""The two errors that end a command with a message in place of a traceback."""


class UserError(Exception):
    """Something the user can fix. The message names the place and the fix, and the CLI exits with 2."""


class RunFailed(Exception):
    """Training started and could not finish, as on a non-finite loss. The CLI exits with 1."""
