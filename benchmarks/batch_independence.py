"""Counts the answers of an export that change with the batch, and times it alone and in batches.

python benchmarks/batch_independence.py RUN ENGINE DATA/banking77/test.csv [ROWS]
"""

import csv
import random
import sys
import time
from pathlib import Path

import hfrecipes


def main(folder: str, engine: str, data: str, rows: str = "200") -> None:
    run = hfrecipes.load(folder)
    with Path(data).open(encoding="utf-8", newline="") as file:
        texts = [row["text"] for row in csv.DictReader(file)]
    texts = random.Random(0).sample(texts, int(rows))
    run.generate(texts[0], engine=engine)  # Loading is not timed.
    answers = {}
    for size in (1, 32):
        began = time.perf_counter()
        answers[size] = run.generate(texts, engine=engine, batch_size=size)
        print(f"Batches of {size}: {len(texts) / (time.perf_counter() - began):,.1f} rows a second")
    pairs = list(zip(*answers.values(), strict=True))
    moved = max(abs((alone.confidence or 0) - (batched.confidence or 0)) for alone, batched in pairs)
    changed = sum(alone.output != batched.output for alone, batched in pairs)
    print(f"{changed} of {len(pairs)} outputs differ, and confidence by up to {moved:.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
