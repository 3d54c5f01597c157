"""What `objective.class_weights=balanced` does for a label that has 1% of the training rows.

python benchmarks/rare_label.py DATA/banking77 FOLDER

It takes every fourth of Banking77's intents, with 50 rows each, and cuts one down. All their test rows are scored.
"""

import argparse
import csv
import random
from pathlib import Path

import hfrecipes
from hfrecipes.report.summary import findings

ROWS_A_LABEL = 50


def read(path):
    with path.open(encoding="utf-8", newline="") as file:
        return [{"text": row["text"], "label": row["category"]} for row in csv.DictReader(file)]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    train, test = read(options.data / "train.csv"), read(options.data / "test.csv")
    random.Random(0).shuffle(train)
    labels = sorted({row["label"] for row in train})[::4]
    rare = random.Random(0).choice(labels)
    rows = [
        row for label in labels if label != rare for row in [r for r in train if r["label"] == label][:ROWS_A_LABEL]
    ]
    rows += [row for row in train if row["label"] == rare][: round(len(rows) / 99)]
    test = [row for row in test if row["label"] in labels]
    for weights in (None, "balanced"):
        run = hfrecipes.run(
            "classify",
            rows,
            eval_data=test,
            output=options.folder / str(weights),
            objective={"class_weights": weights, "primary_metric": f"recall:{rare}"},
            disable_tqdm=True,
        )
        print(f"class_weights={weights}, {len(rows)} rows:", *findings(run.metrics), sep="\n  ", flush=True)


if __name__ == "__main__":
    main()
