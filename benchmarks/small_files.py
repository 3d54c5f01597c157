"""What `classify` makes of a small labelled file by default, beside the frozen encoder, and how true its estimate is.

python benchmarks/small_files.py DATA FOLDER [--rows 100 200] [--seed 1] [--tasks NAME ...]

Each task is drawn from a training file, or for `ratings` from E2E's dev file, and is scored on up to 900 other rows.
"""

import argparse
import csv
import json
import random
import re
import shutil
import time
from collections import Counter
from pathlib import Path

import hfrecipes

EMOTIONS = ("anger", "sadness", "joy", "curiosity", "gratitude", "admiration")
TRANSFERS = ("pending_transfer", "transfer_not_received_by_recipient", "balance_not_updated_after_bank_transfer")
TONES = ("negative", "positive")
RATING = re.compile(r"rating\[(low|average|high)\]")
SCORED = 900


def read(path):
    with path.open(encoding="utf-8", newline="") as file:
        if path.suffix == ".jsonl":
            return [json.loads(line) for line in file]
        if path.suffix == ".tsv":
            return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
        return list(csv.DictReader(file))


def tasks(data):
    """Each is a dict of texts and their labels."""
    comments = {row["text"]: row["labels"] for row in read(data / "goemotions/train.jsonl")}
    feelings = {text: [each for each in own if each in EMOTIONS] for text, own in comments.items()}
    bookings = {row["text"]: "_".join(sorted(row["fields"])) for row in read(data / "restaurant8k/train.jsonl")}
    sizes = Counter(bookings.values())
    ratings = {row["ref"]: RATING.search(row["mr"]) for row in read(data / "e2e/devset.csv")}
    tones = {row["sentence"].strip(): TONES[int(row["label"])] for row in read(data / "sst2/train.tsv")}
    intents = {row["text"]: row["category"] for row in read(data / "banking77/train.csv")}
    reviews = {row["text_a"]: row["label"] for row in read(data / "chnsenticorp/train.tsv")}
    return {
        "emotions": {text: own[0] for text, own in feelings.items() if own and len(comments[text]) == 1},
        "several": {text: own for text, own in feelings.items() if own},
        "fields": {text: label or "none" for text, label in bookings.items() if sizes[label] > 150},
        "ratings": {text: found[1] for text, found in ratings.items() if found},
        "sentiment": {text: label for text, label in tones.items() if text.endswith(".") and len(text.split()) >= 8},
        "transfers": {text: label for text, label in intents.items() if label in TRANSFERS},
        "chinese": {text: label for text, label in reviews.items() if len(text) < 80},
    }


def measure(train, test, output, **settings):
    began = time.perf_counter()
    run = hfrecipes.run("classify", train, output=output, disable_tqdm=True, **settings)
    seconds, estimate = time.perf_counter() - began, run.metrics["estimate"]
    score, (low, high) = run.evaluate(test)[estimate["metric"]], estimate["interval"]
    kept = [stage["name"] for stage in run.metrics["stages"] if stage["kept"]][-1]
    shutil.rmtree(output)
    return f"{score:.3f} ({kept}, {seconds:.0f} s, said {estimate['value']:.3f}, {low:.3f} to {high:.3f})"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, nargs="+", default=[100, 200])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--tasks", nargs="+")
    options = parser.parse_args()
    found = tasks(options.data)
    for name in options.tasks or found:
        rows = [{"text": text, "label": label} for text, label in found[name].items()]
        random.Random(options.seed).shuffle(rows)
        for count in options.rows:
            train, test, output = rows[:count], rows[count:][-SCORED:], options.folder / f"{name}-{count}"
            default, frozen = measure(train, test, output), measure(train, test, output, objective={"tune": False})
            print(f"{name} {count}: default {default}, frozen {frozen}", flush=True)


if __name__ == "__main__":
    main()
