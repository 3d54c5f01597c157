"""The time of a later round beside an earlier release's run on the same labels, and of a pool ten times the size.

python -m benchmarks.few_labels_speed round FOLDER/seed-0 EARLIER/bin/hfrecipes    # after benchmarks.few_labels
python -m benchmarks.few_labels_speed pool DATA/banking77 [OPTION ...]                 # options of `run`
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.few_labels import read, write
from benchmarks.whole_command import HFRECIPES, timed


def later_round(loop, earlier, folder):
    sheet = loop / "sheet-10.csv"
    labelled = [{"text": row["text"], "label": row["label"]} for row in read(sheet) if row["label"]]
    alone, given = write(folder / "a.csv", labelled), ("--data", sheet, "--labels", loop / "labels.txt")
    before = timed(earlier, "run", "classify", "--data", alone, "--output", folder / "a").seconds
    run = timed(*HFRECIPES, "run", "classify", *given, "--output", folder / "b").seconds
    audit = timed(*HFRECIPES, "audit", folder / "b", "--output", folder / "next.csv").seconds
    print(f"before {before:.0f} s; run {run:.0f} s ({run / before:.2f}); audit {audit:.0f} s ({audit / before:.2f})")


def pools(data, folder, options):
    """Each text comes ten times, with another word before it, so that every one has to be read."""
    train, folder = read(data / "train.csv")[:10_000], Path(folder)
    labels = ",".join(sorted({row["category"] for row in read(data / "train.csv")}))
    openings = ["hi", "hello", "hey", "so", "well", "sorry", "please", "ok", "also", "quick"]
    for copies in (1, 10):
        rows = [{"text": f"{word} {row['text']}"} for word in openings[:copies] for row in train]
        pool, run, cache = write(folder / f"{copies}.csv", rows), folder / f"run-{copies}", folder / f"c{copies}"
        given = "--data", pool, "--labels", labels, "--output", run, *options
        first = timed(*HFRECIPES, "run", "classify", *given, cache=cache)
        second = timed(*HFRECIPES, "audit", run, "--output", folder / f"next-{copies}.csv", cache=cache)
        peak = max(first.peak_gb, second.peak_gb)
        print(f"{len(rows):,} rows: run {first.seconds:.0f} s, audit {second.seconds:.0f} s, {peak:.1f} GB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if sys.argv[1] == "round":
            later_round(Path(sys.argv[2]), sys.argv[3], Path(scratch))
        else:
            pools(Path(sys.argv[2]), scratch, sys.argv[3:])
