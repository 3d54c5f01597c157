"""What every reader is given and what it hands back: records under the user's own column names."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from hfrecipes.data.spec import Data, Row

logger = logging.getLogger("hfrecipes")

# A long novel has 3 million characters, and real records nest a handful of levels.
MAX_ROW_CHARACTERS = 32_000_000
MAX_NESTING = 64


class Record(NamedTuple):
    """One line, item or poem, as the file has it."""

    cells: Row
    place: str
    broken: str | None = None
    """Why it does not parse."""
    unwanted: str | None = None
    """Why it is no example although it parses, as with a repeated header."""


@dataclass(frozen=True)
class Part:
    """The records of one file, stream or frame."""

    name: str
    columns: list[str]
    records: Callable[[], Iterator[Record]]
    """Starts again at each call, since some choices need a look at a whole column first."""
    plain: bool = False
    """The reader named the columns itself, so `data.columns` does not apply."""


@dataclass(frozen=True)
class File:
    path: Path
    name: str
    """The path below the folder that was given, so that no message or report holds a local directory."""
    in_folder: bool = False

    @property
    def suffix(self) -> str:
        return Path(self.path.name.lower().removesuffix(".gz")).suffix


@dataclass(frozen=True)
class HubReading:
    splits: tuple[str, ...] = ("train",)
    """The first of these that the data set has is read, unless its name gives one."""
    sample: bool = False
    """Whether a limited number of rows is drawn from the whole, and not taken from the start."""


@dataclass
class Request:
    """One reading of a source: what is wanted from it, and what the user has been told so far."""

    spec: Data
    for_inputs: bool = False
    quiet: bool = False
    hub: HubReading = field(default_factory=HubReading)
    notices: dict[str, int] = field(default_factory=dict)
    """Each message with its level, kept so that rows reused from the cache come with the same notices."""

    @property
    def needed(self) -> tuple[str, ...]:
        return self.spec.needed(for_inputs=self.for_inputs)

    @property
    def main_column(self) -> str:
        """The column that a bare text fills."""
        return "text" if "text" in self.needed else (self.needed or self.spec.input_columns)[0]

    def tell(self, message: str, level: int = logging.INFO) -> None:
        if message not in self.notices and not self.quiet:
            self.notices[message] = level
            logger.log(level, "%s", message)

    def warn(self, message: str) -> None:
        self.tell(message, logging.WARNING)


def listing(items: Iterable[object], most: int = 12) -> str:
    """The first few items, short enough for a one-line message."""
    texts = [" ".join(str(item).split()) for item in items]
    shown = ", ".join(text if len(text) <= 48 else text[:47] + "…" for text in texts[:most])
    return shown + (f" and {len(texts) - most:,} more" if len(texts) > most else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
