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

import torch
from datasets import Dataset
from setfit import SetFitModel, Trainer, TrainingArguments
from sklearn.linear_model import LogisticRegression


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
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):  # As our own tuning has it.
            Trainer(model, arguments, Dataset.from_list(rows)).train()
    print(f"{count} labels, trained in {time.process_time() - began:.0f} s of CPU time")
    known, asked = (model.encode([row["text"] for row in each]) for each in (rows, test))
    weaker = LogisticRegression(C=30, max_iter=1000).fit(known, [row["label"] for row in rows])
    for name, head in (("its default head", model.model_head), ("a head with our penalty", weaker)):
        print(f"  {head.score(asked, [row['label'] for row in test]):.1%} with {name}")


if __name__ == "__main__":
    main()
