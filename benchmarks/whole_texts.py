"""`classify` on Banking77's messages, alone and after or before polite filler, with and without filler in training.

python benchmarks/whole_texts.py DATA/banking77 FOLDER [--every 8] [--words 600] [--training plain filler]

It trains at the defaults on 10 rows an intent, and has `generate` label every eighth test row. The filler is
model-written, and drawn anew for each row from polite_filler.txt. A run that is already in FOLDER is used again.
"""

import argparse
import csv
import random
import resource
import subprocess
import sys
from pathlib import Path

from banking77 import draw, write

FILLER = Path(__file__).with_name("polite_filler.txt").read_text(encoding="utf-8").splitlines()


def read(path):
    with path.open(newline="", encoding="utf-8") as file:
        return [tuple(row) for row in csv.reader(file)][1:]


def padded(text, place, words, rng):
    """A message with no full stop runs on into the filler after it."""
    filler = []
    for sentence in rng.sample(FILLER, len(FILLER)):
        if sum(len(each.split()) for each in filler) < words:
            filler.append(sentence)
    return " ".join({"alone": [text], "after": [*filler, text], "before": [text, *filler]}[place])


def hfrecipes(*arguments):
    """Its CPU seconds."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    subprocess.run([sys.executable, "-m", "hfrecipes", *map(str, arguments)], check=True, capture_output=True)
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--every", type=int, default=8)
    parser.add_argument("--words", type=int, default=600)
    parser.add_argument("--training", nargs="+", choices=["plain", "filler"], default=["plain", "filler"])
    options = parser.parse_args()
    folder, words = options.folder, options.words
    folder.mkdir(exist_ok=True)
    train, test = draw(read(options.data / "train.csv"), 0), read(options.data / "test.csv")[:: options.every]
    for training in options.training:
        run, rng = folder / training, random.Random(0)
        places = ["alone"] if training == "plain" else ["after", "before"]
        rows = [(padded(text, rng.choice(places), words, rng), label) for text, label in train]
        if not (run / "model").is_dir():
            seconds = hfrecipes("run", "classify", "--data", write(folder / "train.csv", rows), "--output", run)
            print(f"{training} training: {seconds:.0f} CPU s", flush=True)
        for place in ("alone", "after", "before"):
            rng, output = random.Random(1), folder / f"{training}-{place}-output.csv"
            data = write(folder / f"{place}.csv", [(padded(text, place, words, rng), label) for text, label in test])
            output.unlink(missing_ok=True)
            seconds = hfrecipes("generate", run, "--data", data, "--output", output)
            with output.open(newline="", encoding="utf-8-sig") as file:
                right = [row["output"] == row["label"] for row in csv.DictReader(file)]
            print(f"  {place}: {sum(right) / len(right):.1%} of {len(right):,}, in {seconds:.0f} CPU s", flush=True)


if __name__ == "__main__":
    main()
