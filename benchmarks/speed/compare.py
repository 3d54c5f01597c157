"""Times hfrecipes against a plain Trainer script and TRL, each in fresh processes, with the same work and precision.

python benchmarks/speed/compare.py --data DATA [ROW ...]

DATA holds wikitext-2-raw/, commongen/ and e2e/. Without it the bundled samples are used, whose rows are more even.
"""

import argparse
import dataclasses
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from jobs import JOBS, Job, encode, needed_flops, read_rows, real_tokens

CUDA = torch.cuda.is_available()
WAYS = {
    "plain": "plain script",
    "ours": "hfrecipes",
    "best": "plain, grouped",
    "trl": "TRL",
    "trl best": "TRL at its best",
}
ROWS = [*JOBS, "batch", "evaluate", "generate"]


def multiply_rate(bf16: bool) -> float:
    """FLOPs a second of the best of ten large products."""
    size, device = (8192, "cuda") if CUDA else (2048, "cpu")
    matrix, best = torch.randn(size, size, device=device, dtype=torch.bfloat16 if bf16 else torch.float32), 0.0
    for _ in range(10):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        best = max(best, 2 * size**3 / (time.perf_counter() - began))
    return best


@dataclasses.dataclass
class Bench:
    data: Path | None
    models: Path | None
    bf16: bool
    ways: list[str]
    steps: int | None
    seeds: list[int]

    def located(self, model: str) -> str:
        local = self.models and self.models / model.rpartition("/")[2]
        return str(local) if local and local.is_dir() else model

    @contextmanager
    def prepared(self, job: Job) -> Iterator[tuple[Job, Path, list[dict]]]:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            model = self.located(job.model)
            job, tokenizer = dataclasses.replace(job, model=model), tf.AutoTokenizer.from_pretrained(model)
            held_out, rows = read_rows(job, self.data, tokenizer, job.batch * job.steps)
            for part, chosen in {"held_out": held_out, "train": rows}.items():
                (folder / f"{part}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in chosen))
            yield job, folder, [encode(job, row, tokenizer) for row in rows]

    def run(self, task: str, way: str, job: Job, folder: Path) -> dict[str, Any]:
        shutil.rmtree(folder / "run", ignore_errors=True)
        order = {"task": task, "way": way, "job": dataclasses.asdict(job), "folder": str(folder)}
        order |= {"bf16": self.bf16, "launched": time.time()} if task == "training" else {}
        command = [sys.executable, str(Path(__file__).with_name("contestant.py")), json.dumps(order)]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            return {"error": done.stderr.strip().rpartition("\n")[2][:200]}
        return json.loads((folder / "result.json").read_text())

    def training(self, name: str, job: Job, ways: list[str]) -> None:
        with self.prepared(job) as (job, folder, examples):
            tokens, rate = real_tokens(job, examples), multiply_rate(self.bf16)
            flops = needed_flops(job, examples, tf.AutoConfig.from_pretrained(job.model))
            print(f"\n{name}: {job.steps} steps of {job.batch}, {tokens:,} tokens, {rate / 1e9:,.0f} GFLOP/s")
            print(f"{'':16} tokens/s  speed  of limit  peak GB  first step  held-out loss")
            first = None
            for way in (way for way in ways if job.kind == "causal" or "trl" not in way):
                if "error" in (found := self.run("training", way, job, folder)):
                    print(f"{WAYS[way]:16} failed: {found['error']}")
                    continue
                first = first or found["seconds"]
                print(
                    f"{WAYS[way]:16}{tokens / found['seconds']:9,.0f}{first / found['seconds']:6.2f}×"
                    f"{flops / found['seconds'] / rate:10.0%}{found['memory'] / 1e9:9.2f}{found['start']:10.1f} s"
                    f"{found['loss']:15.4f}",
                    flush=True,
                )

    def against_plain(self, task: str, job: Job) -> None:
        with self.prepared(job) as (job, folder, examples):
            plain, ours = (self.run(task, way, job, folder) for way in ("plain", "ours"))
        outputs = zip(plain.pop("outputs", []), ours.pop("outputs", []), strict=False)
        same = [first == second for first, second in outputs]
        print(f"\n{task} of {len(examples)} rows\nplain script    {plain}\nhfrecipes       {ours}")
        if "error" not in plain | ours:
            print(f"{plain['seconds'] / ours['seconds']:.2f}×" + f", {sum(same)} outputs the same" * bool(same))

    def row(self, name: str) -> None:
        if name == "batch":
            self.training(
                "causal_lm at eight times the batch",
                dataclasses.replace(JOBS["causal_lm"], batch=64, steps=2),
                ["ours"],
            )
        elif name == "evaluate":
            self.against_plain("evaluation", JOBS["causal_lm"])
        elif name == "generate":
            self.against_plain(
                "generation", dataclasses.replace(JOBS["keywords2text"], model="google/flan-t5-small", steps=4)
            )
        else:
            steps = self.steps or JOBS[name].steps * (15 if CUDA else 1)
            for seed in self.seeds:
                self.training(name, dataclasses.replace(JOBS[name], steps=steps, seed=seed), self.ways)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; by default all")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--models", type=Path, help="a folder of models to use in place of the Hub's of the same name")
    parser.add_argument("--bf16", action="store_true", default=CUDA, help="for everyone; the default on a GPU")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--steps", type=int)
    parser.add_argument("--seeds", nargs="+", type=int, default=[42], help="several show how much of a gap is chance")
    arguments = vars(parser.parse_args())
    rows = arguments.pop("rows") or ROWS
    if unknown := set(rows) - set(ROWS):
        parser.error(f"there is no row {unknown.pop()}")
    tf.logging.set_verbosity_error()
    for name in rows:
        Bench(**arguments).row(name)


if __name__ == "__main__":
    main()
