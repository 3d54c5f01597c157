"""The commands that put a finished model to use: `export`, `serve` and `chat`."""

import sys
from argparse import Namespace
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING

from hfrecipes.cli import display
from hfrecipes.cli.display import show
from hfrecipes.cli.process import quiet_libraries
from hfrecipes.errors import UserError
from hfrecipes.escaping import plain
from hfrecipes.invocation import program, quoted
from hfrecipes.report.exports import NOTE, export_table, export_verdict
from hfrecipes.report.summary import metric_table, remark
from hfrecipes.runs.folder import RunFolder
from hfrecipes.runs.writing import to_json

if TYPE_CHECKING:
    from hfrecipes.api.runs import Run
    from hfrecipes.generate.conversation import Conversation


def _open(arguments: Namespace) -> "Run":
    folder = RunFolder(arguments.run)
    folder.read_record()
    folder.finished_model()
    quiet_libraries()
    from hfrecipes.api.runs import load

    return load(arguments.run, trust_remote_code=arguments.trust_remote_code)


def export(arguments: Namespace) -> int:
    made = _open(arguments).export(arguments.to, arguments.quantize)
    if arguments.json:
        show(to_json({name: value for name, value in asdict(made).items() if name != "weights"}))
        return int(bool(made.problems))
    scores, run = metric_table({"model/": made.reference, made.name: made.metrics}), quoted(str(arguments.run))
    parts = [export_verdict(made), display.table(export_table([made])), display.table(scores), NOTE]
    command = f"generate {run} --engine {made.name} INPUT"
    if made.lost_quality and made.larger:
        command = f"export {run} --to {made.format} --quantize {made.larger}"
    place = f"It is in {arguments.run / 'exports' / made.name}."
    show("\n\n".join([*parts, place if made.problems else f"{place} Next:\n  {program()} {command}"]))
    return int(bool(made.problems))


def serve(arguments: Namespace) -> None:
    options = {"min_confidence": arguments.min_confidence, "precision": arguments.precision}
    _open(arguments).serve(arguments.host, arguments.port, api_key=arguments.api_key, **options)


def chat(arguments: Namespace) -> None:
    options = {name: getattr(arguments, name) for name in ("max_new_tokens", "temperature", "seed")}
    conversation = _open(arguments).chat(arguments.system, **options)
    opening, is_typed = list(conversation.turns), sys.stdin.isatty()
    if is_typed:
        with suppress(ImportError):
            import readline  # noqa: F401  Importing it gives `input` its line editing.
        print("/new starts again, and /quit or Ctrl-D ends. Ctrl-C stops a reply.", file=sys.stderr)
    while True:
        try:
            text = input("\n> " if is_typed else "").strip()
        except EOFError:
            return
        if text == "/quit":
            return
        if text == "/new":
            conversation.turns = list(opening)
        elif text and (said := _reply(conversation, text, is_typed=is_typed)):
            print(plain(f"[{said}]"), file=sys.stderr)


def _reply(conversation: "Conversation", text: str, *, is_typed: bool) -> str:
    """Prints it as it comes, and returns any remark."""
    try:
        reply = conversation.say(text, lambda piece: print(plain(piece), end="", flush=True))
    except UserError as error:
        return str(error)
    except KeyboardInterrupt:
        if not is_typed:
            raise
        return "stopped, and left out of the history"
    finally:
        print(flush=True)
    return remark(reply.status, reply.note)
