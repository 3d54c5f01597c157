"""Spells the commands that the program suggests, for the shell of this system."""

import os
import re
import shlex
import shutil
import sys
from importlib.metadata import requires
from pathlib import Path


def quoted(word: str | os.PathLike[str]) -> str:
    """One shell word. An apostrophe reads better in double quotes, where nothing else in the text forbids them."""
    text = os.fspath(word)
    if sys.platform == "win32":
        return _quoted_for_windows(text)
    return f'"{text}"' if "'" in text and not set(text) & set('"$`\\!') else shlex.quote(text)


def _quoted_for_windows(text: str) -> str:
    """cmd knows only double quotes, and PowerShell takes them too. Neither takes a line break in a pasted word."""
    if re.fullmatch(r"[\w+=:./\\-]+", text):
        return text
    text = re.sub(r'(\\+)(?="|$)', r"\1\1", " ".join(text.splitlines()))  # Before a quote, they would escape it.
    return '"' + text.replace('"', '""') + '"'


def can_be_pasted(text: str) -> bool:
    """On Windows no quotes keep both cmd and PowerShell from expanding these."""
    return sys.platform != "win32" or not re.search("[$`%“”„\n]", text)


def program() -> str:
    """What to type to start this program again: under `make`, its environment is not on the PATH."""
    if shutil.which("hfrecipes"):
        return "hfrecipes"
    script = shutil.which("hfrecipes", path=Path(sys.executable).parent)
    if script is None:
        return f"{quoted(sys.executable)} -m hfrecipes"
    return quoted(os.path.relpath(script) if Path(script).is_relative_to(Path.cwd()) else script)


def install_command(extra: str) -> str:
    """Names the extra's own requirements, since no index has hfrecipes."""
    listed = (each.partition("; ") for each in requires("hfrecipes") or [])
    return " ".join(["pip install", *(quoted(name) for name, _, marker in listed if marker == f'extra == "{extra}"')])
