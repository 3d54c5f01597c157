"""How the split's time and memory grow from 100,000 rows to a million, near-duplicates included.

python benchmarks/split_speed.py DATA/goemotions/train.jsonl

The rows are drawn from a bigram model of that file's texts. A fifth are copies, with "Re:" or with a signature.
"""

import argparse
import itertools
import json
import os
import random
import tracemalloc
from collections import defaultdict
from pathlib import Path

from hfrecipes.cli.process import tune_allocator
from hfrecipes.data.spec import Data
from hfrecipes.data.split import split
from hfrecipes.data.table import read_table

SPEC = Data(columns={"text": str, "label": str}, eval_limit=2000)
COPIES = ("Re: {}", "{}\nKind regards,\nthe front desk")


def made_up_rows(path, count):
    following, rng, rows = defaultdict(list), random.Random(0), []
    for line in path.read_text(encoding="utf-8").splitlines():
        for word, after in itertools.pairwise(["", *json.loads(line)["text"].split(), ""]):
            following[word].append(after)
    while len(rows) < count:
        words = [""]
        for _ in range(rng.randint(8, 24)):
            words.append(rng.choice(following[words[-1]]))
        text = " ".join(filter(None, words))
        forms = ["{}", rng.choice(COPIES)] if rng.random() < 0.25 else ["{}"]
        rows += [{"text": form.format(text), "label": str(len(rows))} for form in forms]
    return rows[:count]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("texts", type=Path)
    parser.add_argument("--memory", action="store_true", help="repeat each split under tracemalloc, which is slow")
    options, seconds = parser.parse_args(), []
    tune_allocator()  # As the command line does.
    for count in (100_000, 1_000_000):
        table = read_table(made_up_rows(options.texts, count), SPEC)
        began = os.times()
        train, held_out = split(table, SPEC, 0)
        user, system = os.times().user - began.user, os.times().system - began.system
        seconds.append((user, user + system))
        crossed = set(held_out.rows["label"]) & set(train.rows.with_format("arrow")[:]["label"].to_pylist())
        print(
            f"{count:,} rows: {user:.1f} s user, {system:.1f} s system, {len(crossed)} copies crossed",
            flush=True,
        )
        if options.memory:
            tracemalloc.start()
            split(table, SPEC, 0)
            print(f"  peak memory {tracemalloc.get_traced_memory()[1] / 1e6:,.0f} MB", flush=True)
            tracemalloc.stop()
    user, whole = (large / small for small, large in zip(*seconds, strict=True))
    print(f"Ten times the rows take {whole:.1f} times the CPU time, and {user:.1f} times the user time.")


if __name__ == "__main__":
    main()
