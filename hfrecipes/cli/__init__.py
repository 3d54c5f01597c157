"""The `hfrecipes` command."""

import sys
import time
from collections.abc import Sequence

from hfrecipes import ranks
from hfrecipes.cli import process
from hfrecipes.cli.parser import parse
from hfrecipes.clock import timed_run
from hfrecipes.errors import RunFailed, UserError, fix_for
from hfrecipes.terminal import plain


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(sys.argv[1:] if argv is None else argv)
    try:
        with process.prepared(verbose=arguments.verbose), timed_run():
            return arguments.handler(arguments) or 0
    except (UserError, RunFailed) as error:
        if not ranks.is_main():  # If the first has the same error, the launcher ends this one before it speaks.
            time.sleep(10)
        print(f"{'Error' if isinstance(error, UserError) else 'The run failed'}: {plain(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As under `| head`.
        process.discard(sys.stdout)
        return 141
    except OSError as error:
        if error.errno is None:
            raise
        cause = f"{error.filename or 'A file'}: {error.strerror}"
        print(plain(f"Error: {cause}. {fix_for(error.errno)}, and try again."), file=sys.stderr)
        return 2
