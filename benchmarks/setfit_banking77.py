"""SetFit on random rows of Banking77, with `classify`'s encoder and the 20 pairs a row of SetFit's paper.

python benchmarks/setfit_banking77.py DATA/banking77 LABELS [SEED]

It needs `setfit`, in an environment of its own. The rows are those of `benchmarks.few_labels --random`.
"""

import csv
import random
import sys
import tempfile
import time
from pathlib import Path

from datasets import Dataset
from setfit import SetFitModel, Trainer, TrainingArguments


def read(path):
    with path.open(newline="", encoding="utf-8") as file:
        return [{"text": row["text"], "label": row["category"]} for row in csv.DictReader(file)]


def main():
    data, count, seed = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 0
    train, test = read(data / "train.csv"), read(data / "test.csv")
    rows = [train[at] for at in random.Random(seed).sample(range(len(train)), len(train))[:count]]
    began, model = time.process_time(), SetFitModel.from_pretrained("sentence-transformers/all-MiniLM-L12-v2")
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(folder, num_iterations=20, seed=seed, save_strategy="no", report_to="none")
        Trainer(model, arguments, Dataset.from_list(rows)).train()
    seconds, answers = time.process_time() - began, model.predict([row["text"] for row in test])
    right = sum(answer == row["label"] for answer, row in zip(answers, test, strict=True))
    print(f"{count} labels: {right / len(test):.1%} after {seconds:.0f} s of CPU time")


if __name__ == "__main__":
    main()
