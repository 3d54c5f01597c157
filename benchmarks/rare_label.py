"""What `objective.class_weights=balanced` does for a label that has 1% of the training rows.

python benchmarks/rare_label.py DATA/banking77 FOLDER [--intents N] [--frozen]

It takes every fourth of Banking77's intents, with 50 rows each, and cuts one down. All their test rows are scored.
"""

import argparse
import csv
import random
from pathlib import Path
from statistics import fmean

import hfrecipes
from hfrecipes.report.summary import headline

ROWS_A_LABEL = 50


def read(path):
    with path.open(encoding="utf-8", newline="") as file:
        return [{"text": row["text"], "label": row["category"]} for row in csv.DictReader(file)]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--intents", type=int, default=3, help="how many are cut down, one at a time")
    parser.add_argument("--frozen", action="store_true", help="objective.tune=false")
    options = parser.parse_args()
    train, test = read(options.data / "train.csv"), read(options.data / "test.csv")
    random.Random(0).shuffle(train)
    labels = sorted({row["label"] for row in train})[::4]
    test = [row for row in test if row["label"] in labels]
    recalls = {None: [], "balanced": []}
    for rare in random.Random(0).sample(labels, options.intents):
        others = [label for label in labels if label != rare]
        rows = [row for label in others for row in [r for r in train if r["label"] == label][:ROWS_A_LABEL]]
        rows += [row for row in train if row["label"] == rare][: round(len(rows) / 99)]
        for weights, values in recalls.items():
            objective = {"class_weights": weights, "primary_metric": f"recall:{rare}", "tune": not options.frozen}
            output = options.folder / f"{labels.index(rare)}-{weights}"
            run = hfrecipes.run("classify", rows, eval_data=test, output=output, objective=objective, disable_tqdm=True)
            values.append(run.metrics["tuned"][f"recall:{rare}"])
            print(f"class_weights={weights}: {' '.join(headline(run.metrics))}", flush=True)
    print({weights: f"{fmean(values):.1%}" for weights, values in recalls.items()})


if __name__ == "__main__":
    main()
