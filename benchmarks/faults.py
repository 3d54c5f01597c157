"""Kills runs with SIGKILL at random moments, resumes them, and compares their weights with an unbroken run's.

python benchmarks/faults.py [--kills 50]

The models are the tests' tiny ones, with dropout. A checkpoint is saved every other step, so many kills fall in a save.
Each process is forked from this one, which spares it the imports.
"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", TRANSFORMERS_VERBOSITY="error")
sys.path.insert(0, str(Path(__file__).parent.parent))

import hfrecipes.api.finetune  # noqa: F401
from hfrecipes.cli import main as command_line
from tests import tiny

SETTINGS = ["max_steps=16", "save_steps=2", "logging_steps=3", "per_device_train_batch_size=4", "objective.metrics="]
SETTINGS += ["data.limit=20", "data.eval_limit=3", "use_cpu=true"]
SHORT = "objective.generation.max_new_tokens=16"


def jobs(folder: Path) -> dict[str, list[str]]:
    gpt2 = tiny.save_model("gpt2", folder / "gpt2", resid_pdrop=0.1, attn_pdrop=0.1)
    bert = tiny.save_model("bert", folder / "bert", hidden_dropout_prob=0.1)
    t5 = tiny.save_model("t5", folder / "t5", dropout_rate=0.1)
    return {
        "causal": ["causal_lm", "--model", gpt2, SHORT],
        "masked": ["mlm", "--model", bert],
        "encoder-decoder": ["text2text", "--model", t5, SHORT],
        "electra": ["electra", "model.width=32", "model.depth=1"],
        "pruning": ["prune", "--model", bert],
        "lora": ["causal_lm", "--model", gpt2, "--lora", SHORT],
    }


def quietly(words: list[str]) -> None:
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    sys.exit(command_line(words))


def start(words: list[str], output: Path) -> multiprocessing.Process:
    """Returns once the run has its folder. Before that, there is nothing to lose."""
    resume = ["--resume"] * (output / "run.json").exists()
    arguments = (["run", *words, *SETTINGS, "--output", str(output), *resume],)
    process = multiprocessing.get_context("fork").Process(target=quietly, args=arguments)
    process.start()
    while not (output / "run.json").exists() and process.is_alive():
        time.sleep(0.002)
    return process


def result(output: Path) -> list[bytes]:
    return [path.read_bytes() for path in [*sorted(output.glob("*/model.safetensors")), output / "log.jsonl"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    kills, rng, counts = parser.parse_args().kills, random.Random(0), Counter()
    with tempfile.TemporaryDirectory() as name:
        for number, (job, words) in enumerate(jobs(Path(name)).items()):
            whole = Path(name) / f"{job}-whole"
            process, began = start(words, whole), time.perf_counter()
            process.join()
            seconds, wanted = time.perf_counter() - began, counts["kills"] + len(range(number, kills, 6))
            while counts["kills"] < wanted:
                broken = Path(tempfile.mkdtemp(dir=name))
                process = start(words, broken)
                process.join(rng.uniform(0, seconds))
                process.kill()
                process.join()
                if process.exitcode == 0:  # It had already ended.
                    continue
                counts["in a save"] += any(broken.glob("checkpoints/.checkpoint-*"))
                (process := start(words, broken)).join()
                same = process.exitcode == 0 and result(broken) == result(whole)
                counts.update({"kills": 1, "identical": same})
                if not same:
                    print(f"{job} differs, with exit status {process.exitcode}: {sorted(os.listdir(broken))}")  # noqa: PTH208
            print(job, dict(counts), flush=True)
    sys.exit(counts["identical"] < counts["kills"])


if __name__ == "__main__":
    main()
