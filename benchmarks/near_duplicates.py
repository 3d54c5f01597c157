"""What keeping near-duplicates apart does to Banking77's accuracy, for logistic regression on a frozen encoder.

python benchmarks/near_duplicates.py DATA/banking77

That model is within a point of a tuned one here, and quick enough to fit on many splits.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from hfrecipes.data.overlap import leaked_rows
from hfrecipes.data.spec import Data
from hfrecipes.data.split import split
from hfrecipes.data.table import read_table
from hfrecipes.tasks.linear import fit_linear

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SPEC = Data(columns={"text": str, "label": str})
SEEDS = 10


@torch.no_grad()
def embed(texts):
    tokenizer, model, vectors = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL), {}
    texts = sorted(set(texts), key=len)
    for first in range(0, len(texts), 64):
        batch = tokenizer(texts[first : first + 64], padding=True, return_tensors="pt")
        mask = batch["attention_mask"][..., None]
        means = (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)
        vectors |= dict(zip(texts[first : first + 64], means.numpy(), strict=True))
    return vectors


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    folder = parser.parse_args().data
    train, test = (read_table(folder / name, SPEC) for name in ("train.csv", "test.csv"))
    vectors, names = embed([*train.rows["text"], *test.rows["text"]]), sorted(set(train.rows["label"]))

    def arrays(table):
        rows = table.rows[:]
        return np.stack([vectors[text] for text in rows["text"]]), np.array(list(map(names.index, rows["label"])))

    def right(learned, scored):
        inputs, labels = arrays(scored)
        return fit_linear(*arrays(learned), len(names))(inputs).argmax(1) == labels

    answers, leaked = right(train, test), leaked_rows([train], test, SPEC)
    print(f"Test file: {answers.mean():.2%}, and {answers[~leaked].mean():.2%} without {leaked.sum()} leaked rows")
    for title, reading in (("by equal texts", 4), ("by near-duplicates", 5)):
        scores = [right(*split(train, SPEC, seed, reading=reading)).mean() for seed in range(SEEDS)]
        print(f"Held out {title}: {np.mean(scores):.2%} ± {np.std(scores) / SEEDS**0.5:.2%}", flush=True)


if __name__ == "__main__":
    main()
