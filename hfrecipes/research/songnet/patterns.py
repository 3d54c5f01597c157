"""The lines, rhymes and patterns of Chinese ci."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from hfrecipes.errors import UserError

MARKS = "，。？！：；、"
BLANK, RHYME = "_", "*"
LOST = "□"

_FULL_WIDTH = str.maketrans(",.?!:;＿", "，。？！：；_")
_IGNORED = re.compile(r"</s>|[\s“”‘’「」『』《》\"']")
_LINE = re.compile(f"[^{MARKS}]+[{MARKS}]?")
_CLASSES = (
    "a ia ua · e o uo ie ve · u · i v · ai uai · ao iao · ou iou · an ian uan van · en in uen vn · "
    "ang iang uang · eng ing ueng ong iong · er · ei uei"
)
_CLASS_OF_FINAL = {final: number for number, finals in enumerate(_CLASSES.split("·")) for final in finals.split()}
RHYME_CLASSES = 13


def split_lines(text: str) -> list[str]:
    """Clauses, each with its closing mark. Spaces, line breaks and quotation marks are not part of the form."""
    return _LINE.findall(_IGNORED.sub("", text).translate(_FULL_WIDTH))


def as_sentences(lines: Sequence[str]) -> str:
    """A poem as it is usually printed, with a line break after each sentence."""
    return re.sub("(?<=[。？！])(?=.)", "\n", "".join(lines))


@cache
def rhyme_class(character: str) -> int | None:
    """One of 13 classes, by the final of the character's commonest reading."""
    from pypinyin import Style, lazy_pinyin

    finals = lazy_pinyin(character, style=Style.FINALS, strict=True, errors="ignore")
    return _CLASS_OF_FINAL.get(finals[0]) if finals else None


def line_class(line: str) -> int | None:
    return rhyme_class(last) if (last := line.rstrip(MARKS)[-1:]) else None


def rhyming_lines(lines: Sequence[str]) -> set[int]:
    """The lines of the poem's commonest class; on a tie, of the first seen."""
    classes = [line_class(line) for line in lines]
    commonest = Counter(each for each in classes if each is not None).most_common(1)
    return {number for number, each in enumerate(classes) if commonest and each == commonest[0][0]}


def shape(line: str) -> str:
    """A line's length and marks."""
    return re.sub(f"[^{MARKS}]", BLANK, line)


@dataclass(frozen=True)
class Pattern:
    """What a poem must be. In `lines`, `_` is any character, `*` one that rhymes, and all else is kept."""

    lines: tuple[str, ...]
    tune: str = ""

    @classmethod
    def of_poem(cls, lines: Sequence[str], tune: str = "") -> "Pattern":
        """A poem's form, with the rhyme slot on the lines that really rhyme."""
        rhyming = rhyming_lines(lines)
        slots = rhyming if len(rhyming) > 1 else set()
        return cls(tuple(_with_slot(shape(line), at in slots) for at, line in enumerate(lines)), tune)

    @classmethod
    def of_template(cls, text: str, usual: "Pattern | None" = None) -> "Pattern":
        """Blank line ends rhyme where the template puts a `*`, else where `usual` does, else at a sentence's end."""
        lines = checked_lines(text)
        if usual and [shape(line) for line in lines] != [shape(line) for line in usual.lines]:
            usual = None
        if RHYME not in text:
            slots = [line[-2] == RHYME for line in usual.lines] if usual else [line[-1] in "。？！" for line in lines]
            lines = [_with_slot(line, slot) for line, slot in zip(lines, slots, strict=True)]
        if any(RHYME in line[:-2] for line in lines):
            raise UserError(f"A {RHYME} in a template marks a rhyme, so it goes just before a line's closing mark.")
        return cls(tuple(lines))

    @property
    def slots(self) -> list[int]:
        return [number for number, line in enumerate(self.lines) if line[-2] == RHYME]

    @property
    def given_class(self) -> int | None:
        """The rhyme that the kept line ends have already chosen: those of sentences, where any is kept."""
        ends = [line for line in self.lines if line_class(line) is not None]
        ends = [line for line in ends if line[-1] in "。？！"] or (ends if len(rhyming_lines(ends)) > 1 else [])
        return line_class(ends[min(rhyming_lines(ends))]) if ends else None

    def faults(self, lines: Sequence[str]) -> list[str]:
        if len(lines) != len(self.lines):
            return [f"it has {len(lines)} lines, and the form {len(self.lines)}"]
        found = [
            f"line {number} does not fit {wanted}"
            for number, (line, wanted) in enumerate(zip(lines, self.lines, strict=True), 1)
            if not re.fullmatch(re.sub(r"_|\\\*", f"[^{MARKS}]", re.escape(wanted)), line)
        ]
        classes = {line_class(lines[number]) for number in self.slots} | ({self.given_class} - {None})
        if len(classes) > 1 or None in classes:
            found.append("its rhyme slots do not rhyme")
        return found


def checked_lines(text: str) -> list[str]:
    lines = split_lines(text)
    if not lines or lines[-1][-1] not in MARKS:
        raise UserError(f"Each line of a form ends in one of {MARKS}, and '{text[-20:]}' does not.")
    return lines


def _with_slot(line: str, slot: bool) -> str:
    return line[:-2] + RHYME + line[-1] if slot and line[-2] == BLANK else line
