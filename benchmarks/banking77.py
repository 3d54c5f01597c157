"""`classify` at its defaults on Banking77, beside its baselines, and `audit` on the same rows with flipped labels.

python benchmarks/banking77.py DATA/banking77 FOLDER [--all-rows] [--other-subject FILE]

It trains on three draws of 10 rows an intent, or with --all-rows once on everything, and scores the test file.
"""

import argparse
import csv
import random
import subprocess
import sys
import time
from pathlib import Path

import hfrecipes


def write(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    return path


def draw(rows, seed):
    rng, labels = random.Random(seed), sorted({label for _, label in rows})
    return [row for label in labels for row in rng.sample([row for row in rows if row[1] == label], 10)]


def train(data, test, output):
    command = [sys.executable, "-m", "hfrecipes", "run", "classify", "--data", data, "--test-data", test]
    began = time.perf_counter()
    subprocess.run([*command, "--output", output], check=True, capture_output=True)
    seconds, run = time.perf_counter() - began, hfrecipes.load(output)
    base, confidence = run.metrics["base"], run.metrics["confidence"]
    precise = next(each for each in confidence["precisions"] if each["asked"] == 0.95)
    print(
        f"{output.name}: {seconds:.0f} s, accuracy {run.metrics['tuned']['accuracy']:.3f}, TF-IDF "
        f"{base['tfidf_accuracy']:.3f}, frozen {base['frozen_accuracy']:.3f}, calibration error "
        f"{confidence['calibration_error']:.3f}, {precise}",
        flush=True,
    )
    return run


def audit(run, rows, path):
    rng, labels = random.Random(0), sorted({label for _, label in rows})
    flipped = {
        text: rng.choice([each for each in labels if each != label])
        for text, label in rng.sample(rows, len(rows) * 3 // 100)
    }
    first = run.audit(write(path, [(text, flipped.get(text, label)) for text, label in rows]))[: len(rows) * 6 // 100]
    found = len(flipped.keys() & {each.columns["text"] for each in first})
    print(f"  audit: {found} of {len(flipped)} flipped labels are in the first 6% of rows", flush=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--all-rows", action="store_true")
    parser.add_argument("--other-subject", type=Path, help="a text file of questions that are not about banking")
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    with (options.data / "train.csv").open(newline="", encoding="utf-8") as file:
        everything = [tuple(row) for row in csv.reader(file)][1:]
    sets = {"all": everything} if options.all_rows else {f"ten-{seed}": draw(everything, seed) for seed in range(3)}
    for name, rows in sets.items():
        run = train(write(options.folder / f"{name}.csv", rows), options.data / "test.csv", options.folder / name)
        audit(run, rows, options.folder / f"{name}-flipped.csv")
        if options.other_subject:
            answers = run.generate(options.other_subject.read_text(encoding="utf-8").splitlines(), precision=0.95)
            print(f"  another subject: {sum(each.status == 'unsure' for each in answers)} of {len(answers)} unsure")


if __name__ == "__main__":
    main()
