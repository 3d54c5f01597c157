"""Trains `table2text` on a table, and has rules that share nothing with it judge the rows that it never saw.

python benchmarks/table_quality.py FOLDER [--e2e DATA/e2e/devset.csv] [--rows N] [--held-out]

Without --e2e, the table is the invented catalogue. A run that is already in FOLDER is used again.
"""

import argparse
import csv
import random
import re
from collections import Counter
from functools import partial
from itertools import chain
from pathlib import Path

import sacrebleu
from catalogue import catalogue
from table_checkers import catalogue_errors, e2e_errors

import hfrecipes
from hfrecipes.runs.folder import RunFolder

Rows = list[dict[str, str]]
E2E_COLUMNS = ["name", "eatType", "food", "priceRange", "customer rating", "area", "familyFriendly", "near"]


def facts_of(row: dict[str, str]) -> tuple[tuple[str, str], ...]:
    return tuple((name, value) for name, value in row.items() if name != "text")


def e2e(path: Path) -> tuple[Rows, Rows]:
    """With a column for each attribute. 120 of the combinations of facts are for the test alone."""
    with path.open(encoding="utf-8", newline="") as file:
        rows = [
            dict.fromkeys(E2E_COLUMNS, "")
            | dict(re.findall(r"\s*([^\[,]+)\[([^\]]*)\]", each["mr"]))
            | {"text": each["ref"]}
            for each in csv.DictReader(file)
        ]
    combinations = sorted(set(map(facts_of, rows)))
    random.Random(0).shuffle(combinations)
    test = set(combinations[:120])
    return [row for row in rows if facts_of(row) not in test], [row for row in rows if facts_of(row) in test]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--e2e", type=Path)
    parser.add_argument("--held-out", action="store_true", help="judge the run's own held-out rows, to tune on")
    parser.add_argument("--rows", type=int, help="train on only this many")
    given = parser.parse_args()
    train, test = e2e(given.e2e) if given.e2e else catalogue()
    if given.e2e:
        errors = partial(e2e_errors, names={row[name] for row in train + test for name in ("name", "near")} - {""})
    else:
        known = {name: {row[name] for row in train + test} - {""} for name in ("name", "kind", "material", "colour")}
        errors = partial(catalogue_errors, known=known)
    if not given.folder.exists():  # flan-t5, the recipe's own model, has seen E2E.
        model, limit = "google-t5/t5-small" if given.e2e else None, {"data.limit": given.rows} if given.rows else {}
        hfrecipes.run("table2text", train, model=model, output=given.folder, **limit)
    if given.held_out:
        stored = RunFolder(given.folder).read_lines("held_out.jsonl")
        test = [dict.fromkeys(train[0], "") | dict(row["facts"]) | {"text": row["text"]} for row in stored]
    references: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for row in test:
        references.setdefault(facts_of(row), []).append(row["text"])
    rows, most = [dict(facts) for facts in references], max(map(len, references.values()))
    streams = [[texts[at] if at < len(texts) else None for texts in references.values()] for at in range(most)]
    run = hfrecipes.load(given.folder)
    for name, free in (("free", True), ("checked", False)):
        written = run.generate(rows, free=free)
        found = [errors(row, each.output) for row, each in zip(rows, written, strict=True)]
        unnoted = sum(bool(wrong) and not each.note for wrong, each in zip(found, written, strict=True))
        bleu = sacrebleu.corpus_bleu([each.output for each in written], streams, lowercase=True).score
        print(
            f"{name}: of {len(rows)} outputs, {sum(map(bool, found))} miss or add a fact, {unnoted} with no note. "
            f"{sum(bool(each.note) for each in written)} have a note. BLEU {bleu:.2f}. {dict(Counter(chain(*found)))}"
        )
        lines = (
            f"{each.input}\n    {each.output}\n    {wrong} {each.note}\n"
            for each, wrong in zip(written, found, strict=True)
        )
        (given.folder.parent / f"{given.folder.name}-{name}.txt").write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
