"""Spells the commands that the program suggests."""

import os
import shlex
import shutil
import sys
from pathlib import Path


def quoted(text: str) -> str:
    """One shell word. An apostrophe reads better in double quotes, where nothing else in the text forbids them."""
    return f'"{text}"' if "'" in text and not set(text) & set('"$`\\!') else shlex.quote(text)


def program() -> str:
    """What to type to start this program again: under `make`, its environment is not on the PATH."""
    if shutil.which("hfrecipes"):
        return "hfrecipes"
    script = Path(sys.executable).with_name("hfrecipes")
    if not script.exists():
        return f"{shlex.quote(sys.executable)} -m hfrecipes"
    return shlex.quote(os.path.relpath(script) if script.is_relative_to(Path.cwd()) else str(script))
