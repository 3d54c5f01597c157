"""Time and memory to read, split and encode a table, at its usual size and at ten times the rows, labels or text.

python -m benchmarks.growth

Each job runs in a fresh process, on a tiny model. Imports are not counted.
"""

import csv
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

USUAL = {"rows": 5000, "labels": 200, "words": 20}
JOBS = {"usual": {}, "10 × rows": {"rows": 50_000}, "10 × labels": {"labels": 2000}, "10 × text": {"words": 200}}
JOBS |= {"10 × rows and labels": {"rows": 50_000, "labels": 2000}}


def write_table(path, rows, labels, words):
    rng, vocabulary = random.Random(0), ["the", "dog", "ran", "to", "a", "park", "with", "ball", "and", "cat"]
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        writer.writerows([" ".join(rng.choices(vocabulary, k=words)), f"class {at % labels}"] for at in range(rows))


def measure(folder):
    from hfrecipes.api.plan import Planner
    from hfrecipes.api.request import gather_request

    request = gather_request("classify", {}, data=folder / "rows.csv", model=folder / "model")
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    Planner(request).plan().data_counts()
    return time.perf_counter() - began, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def main():
    from tests import tiny

    with tempfile.TemporaryDirectory() as name:
        tiny.save_model("bert", Path(name, "model"))
        usual = None
        for job, changes in JOBS.items():
            write_table(Path(name, "rows.csv"), **USUAL | changes)
            command, environment = [sys.executable, __file__, name], os.environ | {"HF_DATASETS_CACHE": name}
            seconds, megabytes = json.loads(
                subprocess.check_output(command, env=environment, stderr=subprocess.DEVNULL)
            )
            usual = usual or seconds
            print(f"{job:22}{seconds:6.1f} s{seconds / usual:6.1f}×{megabytes:6.0f} MB more", flush=True)


if __name__ == "__main__":
    print(json.dumps(measure(Path(sys.argv[1])))) if len(sys.argv) > 1 else main()
