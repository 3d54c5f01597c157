"""The shapes of data that the recipes ask for, and a short way to read one."""

from dataclasses import replace

from hfrecipes.data.spec import Data
from hfrecipes.data.table import read_table

DOCUMENTS = Data(columns={"text": str})
KEYWORDS = Data(columns={"keywords": list, "text": str}, optional=("keywords",), unit="line")
POEMS = Data(columns={"text": str, "title": str}, optional=("title",), inputs=("title",), unit="poem")
SONGS = Data(columns={"lines": list, "tune": str}, optional=("tune",), unit="poem")
PAIRS = Data(columns={"source": str, "target": str})
LABELS = Data(columns={"text": str, "label": str, "text_pair": str}, optional=("text_pair",))


def read(source, spec, **settings):
    """Each row as a tuple of the recipe's columns."""
    rows = read_table(source, replace(spec, **settings)).rows
    return [tuple(row.values()) for row in rows.remove_columns(["_place", "_group"])]
