"""Whole commands' time to equal held-out quality: `hfrecipes run` against a plain Trainer script, and TRL.

python -m benchmarks.speed.to_quality DATA [JOB ...]

The script trains for one epoch at each of three rates, with the recipe's batch and in the precision that we choose.
Its best sets the quality. `hfrecipes run` keeps its defaults, and gets the fewest epochs of a ladder that reach it.
Plain transformers judges every saved model, outside the time. Ours also scores the base and the baselines, inside it.
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
import transformers as tf

from benchmarks.speed.jobs import Job, held_out_f1, held_out_loss, read_rows
from benchmarks.whole_command import timed
from hfrecipes.modeling.hardware import best_device, bf16_is_faster

JOBS = {
    "causal": Job("causal_lm", "distilbert/distilgpt2", "wikitext", 4, 1.5e-4, 56, held_out=40),
    "masked": Job("mlm", "distilbert/distilbert-base-uncased", "wikitext", 16, 1e-4, 14, held_out=64),
    "keywords": Job("keywords2text", "google-t5/t5-small", "commongen", 16, 1e-3, 120, held_out=100),
    "tagging": Job("tag", "distilbert/distilbert-base-uncased", "restaurant8k", 16, 1.5e-4, 160, held_out=600),
}
EPOCHS = (0.25, 0.35, 0.5, 0.7, 1, 1.4, 2, 3)


@dataclass(frozen=True)
class Result:
    seconds: float
    quality: float
    """Higher is better: an F1, or a loss with its sign changed."""


def judged(name: str, command: list[str], job: Job, folder: Path) -> Result:
    shutil.rmtree(folder / "run", ignore_errors=True)
    with tempfile.TemporaryDirectory() as cache:  # So that no run gains from the one before it.
        seconds = timed(sys.executable, *command, cache=cache).seconds
    model = job.auto_class.from_pretrained(folder / "run" / "model", dtype=torch.float32)
    quality = held_out_f1(model, job, folder) if job.kind == "tagger" else -held_out_loss(model, job, folder)
    print(f"  {name:28}{seconds:7.1f} s{abs(quality):9.4f}", flush=True)
    return Result(seconds, quality)


def script(way: str, job: Job, folder: Path) -> Result:
    precision = "bf16" if bf16_is_faster(best_device(False)) else "fp32"
    command = [str(Path(__file__).with_name("plain.py")), json.dumps(asdict(job)), str(folder), way, precision]
    return judged(f"{way}, rate {job.rate:.2g}", command, job, folder)


def ours(job: Job, folder: Path, epochs: float) -> Result:
    command = ["-m", "hfrecipes", "run", job.recipe, "--model", job.model, "--output", str(folder / "run")]
    # The tagger's recipe keeps its best checkpoint, which the judged rows must not choose.
    option = "--test-data" if job.kind == "tagger" else "--eval-data"
    command += ["--data", str(folder / "train.jsonl"), option, str(folder / "held_out.jsonl")]
    return judged(f"hfrecipes, {epochs} epochs", [*command, f"num_train_epochs={epochs}"], job, folder)


def quickest_to_reach(quality: float, job: Job, folder: Path) -> Result | None:
    """Down the ladder from its middle while that reaches the quality, or else up it until it does."""
    middle = EPOCHS.index(0.7)
    if (found := ours(job, folder, EPOCHS[middle])).quality < quality:
        longer = (ours(job, folder, epochs) for epochs in EPOCHS[middle + 1 :])
        return next((each for each in longer if each.quality >= quality), None)
    for epochs in reversed(EPOCHS[:middle]):
        if (shorter := ours(job, folder, epochs)).quality < quality:
            break
        found = shorter
    return found


def speed(job: Job, data: Path, folder: Path) -> float:
    """0 if the quality is never reached."""
    parts = read_rows(job, data, tf.AutoTokenizer.from_pretrained(job.model), job.batch * job.steps)
    for name, rows in zip(("held_out", "train"), parts, strict=True):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    by_rate = {
        rate: script("plain", replace(job, rate=rate), folder) for rate in (job.rate / 3, job.rate, job.rate * 3)
    }
    rate = max(by_rate, key=lambda rate: by_rate[rate].quality)
    if job.kind == "causal":
        script("trl", replace(job, rate=rate), folder)
    found = quickest_to_reach(by_rate[rate].quality, job, folder)
    return statistics.median(each.seconds for each in by_rate.values()) / found.seconds if found else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}; by default all")
    parser.add_argument("--size", type=int, default=1, help="so many times the training rows")
    given, speeds = parser.parse_args(), []
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    for name in given.jobs or JOBS:
        job = replace(JOBS[name], steps=JOBS[name].steps * given.size)
        print(f"{name}: {job.model} on {job.batch * job.steps:,} rows", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            speeds.append(speed(job, given.data, Path(folder)))
        print(f"  {speeds[-1]:.2f} times as fast" if speeds[-1] else "  It never reached that quality.", flush=True)
    if all(speeds):
        print(f"The geometric mean is {statistics.geometric_mean(speeds):.2f}.")


if __name__ == "__main__":
    main()
