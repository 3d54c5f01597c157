"""The time of a later round beside an earlier release's run on the same labels, and of a pool ten times the size.

python -m benchmarks.few_labels_speed round FOLDER/seed-0 EARLIER/bin/hfrecipes    # after benchmarks.few_labels
python -m benchmarks.few_labels_speed pool DATA/banking77 [OPTION ...]                 # options of `run`
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.few_labels import read, write

OURS = [sys.executable, "-m", "hfrecipes"]


def timed(*words, cache=None):
    """Seconds, and the peak memory in GB."""
    began, environment = time.perf_counter(), os.environ | ({"HF_DATASETS_CACHE": cache} if cache else {})
    process = subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, words
    return time.perf_counter() - began, usage.ru_maxrss / 2**20


def later_round(loop, earlier, folder):
    sheet = loop / "sheet-10.csv"
    labelled = [{"text": row["text"], "label": row["label"]} for row in read(sheet) if row["label"]]
    before, _ = timed(earlier, "run", "classify", "--data", write(folder / "a.csv", labelled), "--output", folder / "a")
    run, _ = timed(*OURS, "run", "classify", "--data", sheet, "--labels", loop / "labels.txt", "--output", folder / "b")
    audit, _ = timed(*OURS, "audit", folder / "b", "--output", folder / "next.csv")
    print(f"before {before:.0f} s; run {run:.0f} s ({run / before:.2f}); audit {audit:.0f} s ({audit / before:.2f})")


def pools(data, folder, options):
    """Each text comes ten times, with another word before it, so that every one has to be read."""
    train, folder = read(data / "train.csv")[:10_000], Path(folder)
    labels = ",".join(sorted({row["category"] for row in read(data / "train.csv")}))
    openings = ["hi", "hello", "hey", "so", "well", "sorry", "please", "ok", "also", "quick"]
    for copies in (1, 10):
        rows = [{"text": f"{word} {row['text']}"} for word in openings[:copies] for row in train]
        pool, run, cache = write(folder / f"{copies}.csv", rows), folder / f"run-{copies}", str(folder / f"c{copies}")
        given = "--data", pool, "--labels", labels, "--output", run, *options
        first = timed(*OURS, "run", "classify", *given, cache=cache)
        second = timed(*OURS, "audit", run, "--output", folder / f"next-{copies}.csv", cache=cache)
        print(f"{len(rows):,} rows: run {first[0]:.0f} s, audit {second[0]:.0f} s, {max(first[1], second[1]):.1f} GB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if sys.argv[1] == "round":
            later_round(Path(sys.argv[2]), sys.argv[3], Path(scratch))
        else:
            pools(Path(sys.argv[2]), scratch, sys.argv[3:])
