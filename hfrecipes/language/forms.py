"""Verse forms: the named ones, free verse, and shapes that are written out."""

import re
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import NamedTuple

from hfrecipes.errors import UserError
from hfrecipes.limits import MAX_POEM_LINES, MAX_SYLLABLES

_LINE = re.compile(r"([0-9]{1,4})(?:[-–]([0-9]{1,4}))?([A-Za-z])?")


class Beats(NamedTuple):
    """Where a line's stresses fall: on syllable `first`, counted from 0, and on every `period`th after it."""

    period: int
    first: int

    def at(self, position: int) -> bool:
        return position % self.period == self.first

    def after(self, syllables: int) -> "Beats":
        return Beats(self.period, (self.first - syllables) % self.period)


METRES = {
    "iambic": (Beats(2, 1),),
    "trochaic": (Beats(2, 0),),
    "anapaestic": (Beats(3, 2), Beats(3, 1)),  # The first foot may lack a syllable, as in most limericks.
    "dactylic": (Beats(3, 0),),
}


@dataclass(frozen=True)
class Line:
    """What a form asks of one line."""

    fewest: int
    most: int
    rhyme: str = ""  # lines with the same letter rhyme

    @property
    def length(self) -> str:
        return str(self.most) if self.fewest == self.most else f"{self.fewest}-{self.most}"

    def __str__(self) -> str:
        return self.length + self.rhyme


@dataclass(frozen=True)
class Form:
    """The shape of a poem. With no `lines` it is free verse, of `free_lines` lines if that is set."""

    lines: tuple[Line, ...] = ()
    metre: str = ""
    name: str = ""
    free_lines: int | None = None

    @property
    def is_free(self) -> bool:
        return not self.lines

    @property
    def line_count(self) -> int | None:
        return len(self.lines) or self.free_lines

    @property
    def rhyme_groups(self) -> list[list[int]]:
        """The indices of the lines that rhyme together, for each letter that is used more than once."""
        groups: dict[str, list[int]] = {}
        for index, line in enumerate(self.lines):
            groups.setdefault(line.rhyme, []).append(index)
        return [group for letter, group in groups.items() if letter and len(group) > 1]

    def __str__(self) -> str:
        if self.is_free:
            return f"free:{self.free_lines}" if self.free_lines else "free"
        return self.name or " ".join([*map(str, self.lines), self.metre]).strip()


def parse_form(text: str) -> Form:
    """Read a form's name, `free`, `free:12`, or a shape such as `8A 6B 8A 6B`, which may end in a metre."""
    name = text.strip().lower()
    if name in NAMED_FORMS:
        return NAMED_FORMS[name]
    if free := re.fullmatch(r"free(?::\s*([1-9][0-9]{0,3}))?", name):
        return Form(free_lines=int(free[1]) if free[1] else None)
    if name[:1].isdigit():
        return _written_out(text)
    nearest = get_close_matches(name, [*NAMED_FORMS, "free"], n=1)
    hint = f" Did you mean {nearest[0]}?" if nearest and not name.startswith("free") else ""
    raise UserError(
        f"Unknown form {text!r}.{hint} Use {', '.join(NAMED_FORMS)}, free, free:12, "
        'or the syllables and rhyme of each line, as in "8A 6B 8A 6B".'
    )


def _written_out(text: str) -> Form:
    parts = text.replace(",", " ").split()
    metre = parts[-1].lower().replace("anapestic", "anapaestic")
    metre = metre if metre in METRES else ""
    lines = []
    if len(parts) > MAX_POEM_LINES:
        raise UserError(f"The form has {len(parts):,} lines, and the limit is {MAX_POEM_LINES:,}.")
    for part in parts[:-1] if metre else parts:
        match = _LINE.fullmatch(part)
        line = Line(int(match[1]), int(match[2] or match[1]), (match[3] or "").upper()) if match else None
        if line is None or not 1 <= line.fewest <= line.most <= MAX_SYLLABLES:
            raise UserError(
                f"Cannot read {part!r} in the form {text!r}. A line is 1 to {MAX_SYLLABLES} syllables "
                "and an optional rhyme letter, as in 8, 8A or 8-9A. "
                f"The last may be followed by one of {', '.join(METRES)}."
            )
        lines.append(line)
    return Form(tuple(lines), metre)


NAMED_FORMS = {
    name: replace(_written_out(shape), name=name)
    for name, shape in {
        "sonnet": "10A 10B 10A 10B 10C 10D 10C 10D 10E 10F 10E 10F 10G 10G iambic",
        "quatrain": "10A 10B 10A 10B iambic",
        "couplet": "10A 10A iambic",
        "limerick": "8-9A 8-9A 5-6B 5-6B 8-9A anapaestic",
        "haiku": "5 7 5",
    }.items()
}
