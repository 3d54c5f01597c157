"""Scores an `extract` run on test rows that are put after or before polite filler.

python benchmarks/extraction_filler.py RUN DATA/restaurant8k/test.jsonl --rows 40 --words 600
"""

import argparse
import json
import random
from collections import Counter
from pathlib import Path

import hfrecipes

SENTENCES = [
    "I hope this message finds you well.",
    "Thank you so much for your kind attention.",
    "We have always enjoyed your friendly service.",
    "My family speaks highly of your staff.",
    "I am sorry for writing at such length.",
    "It is a pleasure to be in touch again.",
    "Please pass on my regards to the team.",
    "I really appreciate all of your help.",
]


def filler(words: int, rng: random.Random) -> str:
    written: list[str] = []
    while len(written) < words:
        written += rng.choice(SENTENCES).split()
    return " ".join(written)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int, default=40)
    parser.add_argument("--words", type=int, default=600)
    arguments = parser.parse_args()
    run, rng = hfrecipes.load(arguments.run), random.Random(1)
    rows = [json.loads(line) for line in arguments.data.read_text(encoding="utf-8").splitlines()]
    # A bare "13" that answers a question makes no sense inside a letter.
    rows = rng.sample([row for row in rows if row["fields"] and not row["asked"]], arguments.rows)
    layouts = {"alone": "{text}", "after filler": "{filler} {text}", "before filler": "{text} {filler}"}
    for name, layout in layouts.items():
        texts = [layout.format(text=row["text"], filler=filler(arguments.words, rng)) for row in rows]
        answers = run.generate([{"text": text, "asked": ""} for text in texts])
        pairs = [(answer.fields, row["fields"]) for answer, row in zip(answers, rows, strict=True)]
        right = sum(len(given.items() & true.items()) for given, true in pairs)
        f1 = 2 * right / sum(len(given) + len(true) for given, true in pairs)
        print(f"{name}: field F1 {f1:.2f}, {dict(Counter(answer.status for answer in answers))}", flush=True)


if __name__ == "__main__":
    main()
