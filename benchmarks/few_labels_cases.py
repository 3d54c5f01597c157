"""Pools that do not suit the labelling loop, each with 100 labels, beside an earlier release on the same labels.

python -m benchmarks.few_labels_cases DATA FOLDER EARLIER/bin/hfrecipes [CASE ...]
"""

import csv
import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.few_labels import read, rounds, write

INTENTS = 20


def banking(data, name):
    intents = random.Random(0).sample(sorted({row["category"] for row in read(data / "banking77/train.csv")}), INTENTS)
    rows = read(data / f"banking77/{name}.csv")
    return [[(row["text"], intent) for row in rows if row["category"] == intent] for intent in intents]


def uneven(data):
    """From 180 rows of one intent down to 2 of another. The test rows count by the same shares."""
    intents = sorted(banking(data, "train"), key=len, reverse=True)
    pool = [row for at, rows in enumerate(intents) for row in rows[: round(180 * 0.01 ** (at / (INTENTS - 1)))]]
    labels = [label for _, label in pool]
    test = [row for rows in banking(data, "test") for row in rows]
    return pool, test, [labels.count(label) for _, label in test]


def off_topic(data):
    pool, test = ([row for rows in banking(data, name) for row in rows] for name in ("train", "test"))
    others = (data / "goemotions/train.jsonl").read_text(encoding="utf-8").splitlines()[: len(pool) // 4]
    return pool + [(json.loads(line)["text"], None) for line in others], test, None


def tones(path, column, names):
    with path.open(encoding="utf-8") as file:
        rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        return list({row[column].strip(): names[int(row["label"])] for row in rows}.items())


def sst2(data):
    train, test = (tones(data / f"sst2/{name}.tsv", "sentence", ["negative", "positive"]) for name in ("train", "dev"))
    return random.Random(0).sample(train, 3000), test, None


def chinese(data):
    """Its labels are the codes 0 and 1."""
    train, test = (tones(data / f"chnsenticorp/{name}.tsv", "text_a", "01") for name in ("train", "dev"))
    pool = random.Random(0).sample(train, 1000)
    return pool, [row for row in test if row not in pool][:500], None


def rights(program, run, test):
    output = run / "answers.csv"
    inputs = write(run / "inputs.csv", [{"text": text} for text, _ in test])
    subprocess.run([*program, "generate", run, "--data", inputs, "--output", output], check=True, capture_output=True)
    return np.array([row["output"] == label for row, (_, label) in zip(read(output), test, strict=True)])


def main():
    data, folder, earlier, cases = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], sys.argv[4:]
    for case in (uneven, off_topic, sst2, chinese):
        if cases and case.__name__ not in cases:
            continue
        (pool, test, weights), own = case(data), folder / case.__name__
        texts, truth = zip(*pool, strict=True)
        *_, (_, run) = rounds(texts, truth, sorted(set(truth) - {None}), own, seed=0, count=2, each=50)
        rows = [{"text": row["text"], "label": row["label"]} for row in read(own / "sheet-2.csv") if row["label"]]
        before = [earlier, "run", "classify", "--data", write(own / "labelled.csv", rows), "--output", own / "before"]
        subprocess.run(before, check=True, capture_output=True)
        now, then = rights([sys.executable, "-m", "hfrecipes"], run.path, test), rights([earlier], own / "before", test)
        weights = np.array(weights or [1] * len(test))
        draws = np.random.default_rng(0).integers(len(test), size=(2000, len(test)))
        gains = [np.average(now[draw] * 1.0 - then[draw], weights=weights[draw]) for draw in draws]
        low, high = np.percentile(gains, [2.5, 97.5])
        kept = [stage["name"] for stage in run.metrics["stages"] if stage["kept"]][-1]
        print(
            f"{case.__name__}, {len(rows)} labels: {np.average(now, weights=weights):.1%} ({kept}), before "
            f"{np.average(then, weights=weights):.1%} ({low:+.1%} to {high:+.1%}); its own {run.metrics['estimate']}",
            flush=True,
        )


if __name__ == "__main__":
    main()
