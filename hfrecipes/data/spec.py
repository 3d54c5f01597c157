"""What a recipe asks of its data, and the `data.*` settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Row = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Data:
    """The columns that a recipe reads, and how rows are picked and split."""

    columns: Mapping[str, type]
    """Each column's name and kind: `str`, or `list` for a list of strings."""
    optional: tuple[str, ...] = ()
    """Columns that a file may lack. The mapper then finds no such key in the row."""
    inputs: tuple[str, ...] = ()
    """The columns that `generate` reads. By default, the first of `columns`."""
    unit: Literal["document", "poem", "line"] = "document"
    """What one row is in a plain text file."""
    sample: str | None = None
    """The file used without `--data`: a bundled sample's name, or a path beside the recipe."""
    hub: str | None = None
    """A Hub data set that is tried before the sample."""
    public: str | None = None
    """Options that train the recipe on public data, shown after a run on the sample."""

    names: Mapping[str, str] = field(default_factory=dict)
    """The user's name or position for a column, set as `data.columns.NAME=THEIRS`."""
    limit: int | None = None
    eval_limit: int | None = None
    eval_size: float = 0.1
    """The share (below 1) or the count (1 or more) of rows held out."""
    group_by: str | None = None
    prompt: str | None = None
    list_separator: str | None = None
    encoding: str | None = None
    separator: str | None = None
    sheet: str | None = None
