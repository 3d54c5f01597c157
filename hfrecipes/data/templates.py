"""A poem's template, as the command line and Python take it. What comes from a page is never a file's name."""

import os
import re
from pathlib import Path

from hfrecipes.data.decoding import TextFile
from hfrecipes.data.records import File, Request
from hfrecipes.data.spec import Data
from hfrecipes.errors import UserError
from hfrecipes.limits import MAX_INPUT_CHARACTERS, check_template


def read_template(given: str | os.PathLike[str] | None) -> str | None:
    """It is its own text, or the name of a file."""
    if not given:
        return None
    text = os.fspath(given)
    if os.path.isfile(text):  # noqa: PTH113 - Path.is_file raises on a text too long for a file name.
        file = TextFile(File(Path(text), Path(text).name), Request(Data(columns={"text": str})))
        text = file.head(MAX_INPUT_CHARACTERS + 1)
    elif re.fullmatch(r"\S+\.(txt|md)", text):
        raise UserError(f"There is no template file {text}. Check the path after --template.")
    if "<s2>" not in text:  # A file of ci records is as many templates.
        check_template(text)
    return text
