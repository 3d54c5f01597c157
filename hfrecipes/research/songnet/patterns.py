"""The lines, rhymes and patterns of Chinese ci, and which pattern a request asks for."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from hfrecipes.data.spec import Row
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


def poem_lines(row: Row) -> list[str]:
    return [line for item in row["lines"] for line in split_lines(item)]


def usual_patterns(rows: Iterable[Row]) -> dict[str, str]:
    """Each tune's commonest pattern."""
    seen: dict[str, Counter[str]] = {}
    for row in rows:
        if row.get("tune"):
            seen.setdefault(row["tune"], Counter())["".join(Pattern.of_poem(poem_lines(row)).lines)] += 1
    return {tune: patterns.most_common(1)[0][0] for tune, patterns in seen.items()}


def template_records(template: str) -> list[str]:
    """A file may hold one `author<s1>tune<s2>template` record a line."""
    return [line for line in template.splitlines() if line.strip()] if "<s2>" in template else [template]


def requested_pattern(row: Row, tunes: Mapping[str, str]) -> Pattern:
    """From a template if there is one, else from the form, the row's own poem or its tune."""
    tune, form, template = row.get("tune", ""), row.get("form", ""), row.get("template", "")
    if any(mark in tune.translate(str.maketrans(",.", "，。")) for mark in "，。") and tune not in tunes:
        # An input may itself be a template, or a poem to copy the form of.
        tune, form, template = ("", form, tune) if BLANK in tune else ("", tune, template)
    if "<s2>" in template:
        heading, _, template = template.partition("<s2>")
        tune = heading.rpartition("<s1>")[2].strip()
    usual = None
    if form and form not in tunes and any(line[-1] in MARKS for line in split_lines(form)):
        usual = Pattern.of_template(form) if {BLANK, RHYME} & set(form) else Pattern.of_poem(checked_lines(form))
    elif row.get("lines") and not form:
        usual = Pattern.of_poem(checked_lines("".join(row["lines"])))
    elif (tune := form or tune) in tunes:
        usual = Pattern(tuple(split_lines(tunes[tune])))
    elif form or not template:
        raise UserError(_unknown_tune(tune, tunes))
    pattern = Pattern.of_template(template, usual) if template or usual is None else usual
    if form and usual and [len(line) for line in pattern.lines] != [len(line) for line in usual.lines]:
        raise UserError(f"The template breaks its form, whose lines are {''.join(usual.lines)}")
    return Pattern(pattern.lines, tune)


def _unknown_tune(tune: str, tunes: Mapping[str, str]) -> str:
    known = "、".join(difflib.get_close_matches(tune, tunes, n=3, cutoff=0))
    problem = f"The tune {tune} was not in the training poems." if tune else "No form was given."
    if tune and not tunes:
        problem = "This model knows no tune by name: any that it was trained on stay in its run's folder."
    return f"{problem} Give --form {f'a tune such as {known}, or ' if known else ''}a poem whose form is to be copied."
