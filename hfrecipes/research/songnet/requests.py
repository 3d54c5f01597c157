"""Works out which pattern a request to SongNet asks for."""

import difflib
from collections import Counter
from collections.abc import Iterable, Mapping

from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.research.songnet.patterns import BLANK, MARKS, RHYME, Pattern, checked_lines, split_lines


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
