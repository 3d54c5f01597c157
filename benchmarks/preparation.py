"""Times reading and splitting JSON Lines and one plain text file at two sizes, and records the peak memory.

python benchmarks/preparation.py [--megabytes 50 500]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from hfrecipes.data.spec import Data

SPECS = {
    ".jsonl": Data(columns={"keywords": list, "text": str}, unit="line"),
    ".txt": Data(columns={"text": str}),
}


def write_corpus(path: Path, megabytes: int) -> None:
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyzé", k=rng.randint(2, 9))) for _ in range(20_000)]
    texts = [" ".join(rng.choices(words, k=70)) + "." for _ in range(5_000)]
    size = 0
    with path.open("wb") as stream:
        while size < megabytes * 1_000_000:
            row = {"keywords": rng.choices(words, k=4), "text": rng.choice(texts)}
            line = json.dumps(row, ensure_ascii=False) if path.suffix == ".jsonl" else f"{row['text']}\n"
            size += stream.write(f"{line}\n".encode())


def measure(path: Path) -> dict[str, float]:
    from hfrecipes.data.split import split
    from hfrecipes.data.table import read_table

    process = psutil.Process()

    def own_memory() -> int:
        # Pages of a mapped file count as resident, but the system takes them back at will. Linux tells them apart.
        memory = process.memory_info()
        return memory.rss - getattr(memory, "shared", 0)

    samples, finished = [own_memory()], threading.Event()

    def watch() -> None:
        while not finished.wait(0.01):
            samples.append(own_memory())

    threading.Thread(target=watch, daemon=True).start()
    start, cpu_start = time.perf_counter(), time.process_time()
    split(read_table(path, SPECS[path.suffix]), SPECS[path.suffix], seed=0)
    finished.set()
    return {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": time.process_time() - cpu_start,
        "added_mb": (max(samples) - samples[0]) / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[50, 500])
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(arguments.measure)))
        return
    print("| File | First run | Its CPU time | Second run | Added memory |\n|---|---|---|---|---|")
    for suffix in SPECS:
        for megabytes in arguments.megabytes:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"corpus{suffix}")
                write_corpus(path, megabytes)
                command = [sys.executable, __file__, "--measure", str(path)]
                environment = {**os.environ, "HF_DATASETS_CACHE": folder}
                first, second = (json.loads(subprocess.check_output(command, env=environment)) for _ in range(2))
            print(
                f"| {megabytes} MB {suffix} | {first['seconds']:.1f} s | {first['cpu_seconds']:.1f} s "
                f"| {second['seconds']:.1f} s | {first['added_mb']:.0f} MB |",
                flush=True,
            )


if __name__ == "__main__":
    main()
