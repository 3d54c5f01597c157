"""Whole commands under `--minutes`: how long each takes, and how good its model is on a file that no run has seen.

python -m benchmarks.minutes DATA [JOB ...] [--minutes 2 10]
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.whole_command import HFRECIPES, timed


class Job(NamedTuple):
    train: str
    test: str
    metric: str
    scored: int
    options: tuple[str, ...] = ()


WIKITEXT = "wikitext-2-raw/wiki.valid.raw", "wikitext-2-raw/wiki.test.raw"
JOBS = {
    "causal_lm": Job(
        *WIKITEXT, "perplexity", 15, ("--model", "distilbert/distilgpt2", "num_train_epochs=2", "learning_rate=2e-4")
    ),
    "mlm": Job(*WIKITEXT, "perplexity", 30),
    "keywords2text": Job(
        "commongen/train.jsonl", "commongen/dev.jsonl", "perplexity", 400, ("--model", "google-t5/t5-small")
    ),
    "tag": Job("restaurant8k/train.jsonl", "restaurant8k/test.jsonl", "f1", 1500),
    "classify": Job("banking77/train.csv", "banking77/test.csv", "accuracy", 3080),
}


def measure(recipe: str, minutes: float, data: Path) -> None:
    job = JOBS[recipe]
    with tempfile.TemporaryDirectory() as folder:  # With its own cache, so that no run gains from the one before it.
        run = Path(folder) / "run"
        given = "--data", data / job.train, "--minutes", minutes, "--output", run, *job.options
        seconds = timed(*HFRECIPES, "run", recipe, *given, cache=folder).seconds
        steps = json.loads((run / "metrics.json").read_text())["train"]["steps"]
        judged = "--data", data / job.test, f"data.eval_limit={job.scored}", "--json"
        found = timed(*HFRECIPES, "eval", run, *judged, cache=folder).output
    print(
        f"{recipe}, --minutes {minutes:g}: {seconds:.0f} s ({seconds / 60 / minutes - 1:+.0%}), {steps} steps, "
        f"{job.metric} {json.loads(found)[job.metric]:.4g}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}; by default all")
    parser.add_argument("--minutes", type=float, nargs="+", default=[2, 10])
    given = parser.parse_args()
    for recipe in given.jobs or JOBS:
        for minutes in given.minutes:
            measure(recipe, minutes, given.data)


if __name__ == "__main__":
    main()
