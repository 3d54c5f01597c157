"""Leaves an intent of Banking77 out of --labels, and looks for its rows among the groups of `audit`.

python -m benchmarks.few_labels_groups DATA/banking77 FOLDER [INTENTS]

It looks before any label, and after one round of 154 in which the user leaves that intent's rows empty.
"""

import random
import sys
from collections import Counter
from pathlib import Path

from benchmarks.few_labels import read, rounds


def place_of(intent, rows, truth):
    """The first group that is mostly of that intent."""
    for group in sorted({row.label_group for row in rows} - {None}):
        intents = Counter(truth[int(row.columns["id"])] for row in rows if row.label_group == group)
        if 2 * intents[intent] >= intents.total():
            return f"group {group} ({intents[intent]} of its {intents.total()} rows)"
    return "not shown"


def main():
    train, folder = read(Path(sys.argv[1]) / "train.csv"), Path(sys.argv[2])
    pool, truth = [row["text"] for row in train], [row["category"] for row in train]
    intents = sorted(set(truth))
    for intent in random.Random(0).sample(intents, int(sys.argv[3]) if sys.argv[3:] else 6):
        known, labels = [None if each == intent else each for each in truth], [x for x in intents if x != intent]
        runs = rounds(pool, known, labels, folder / intent, seed=0, count=1, each=154)
        places = [f"{count} asked: {place_of(intent, run.audit(next=0), truth)}" for count, run in runs]
        print(f"{intent}: {'; '.join(places)}", flush=True)


if __name__ == "__main__":
    main()
