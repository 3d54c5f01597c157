"""Times full tuning, LoRA and QLoRA on a GPU, beside a plain Trainer and whichever other trainers are installed.

python -m benchmarks.gpu.bench [--output FILE.json] [JOB ...]

It needs no network, and saves each result as it comes. Without a GPU it runs at a tiny size, to show that it works.
"""

import argparse
import json
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.contestant import CUDA, DEVICE, compete
from benchmarks.gpu.jobs import JOBS

SECONDS = 450
# Dense half-precision FLOPs a second, from the makers' sheets. The first name that fits counts.
PEAKS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "H200": 989e12, "A100": 312e12, "T4": 65e12}
_PEERS = {"TRL": "trl", "Liger": "liger_kernel", "Unsloth": "unsloth"}


def peak() -> tuple[float, str]:
    name = torch.cuda.get_device_name() if CUDA else ""
    if published := next((rate for card, rate in PEAKS.items() if card in name), None):
        return published, "published"
    size, best = 8192 if CUDA else 512, 0.0
    matrix = torch.randn(size, size, device=DEVICE, dtype=torch.float16 if CUDA else torch.float32)
    for _ in range(10):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        best = max(best, 2 * size**3 / (time.perf_counter() - began))
    return best, "measured"


def in_own_process(job: str, way: str, seconds: float) -> dict[str, Any]:
    command = [sys.executable, "-m", "benchmarks.gpu.contestant", job, way]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=max(seconds, 0.1))
    except subprocess.TimeoutExpired:
        return {"error": "out of time"}
    if done.returncode:
        return {"error": done.stderr.strip().rpartition("\n")[2][:300]}
    return json.loads(done.stdout.strip().rpartition("\n")[2])


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}; by default all")
    parser.add_argument("--output", type=Path, default=Path("gpu-bench.json"))
    arguments, began, (rate, source), results = parser.parse_args(words), time.monotonic(), peak(), []
    about = {
        "device": torch.cuda.get_device_name() if CUDA else "CPU",
        "torch": torch.__version__,
        f"{source}_peak": rate,
    }
    peers = [name for name, package in _PEERS.items() if find_spec(package) and (CUDA or name == "TRL")]
    print(f"{about}\n{'':32} tokens/s  of peak  peak GB")
    for way in ["hfrecipes", "plain", *["hfrecipes, compiled"] * CUDA, *peers]:  # What matters most comes first.
        for name in arguments.jobs or JOBS:
            job = JOBS[name] if CUDA else JOBS[name].tiny()
            found = in_own_process(name, way, SECONDS - time.monotonic() + began) if CUDA else compete(job, way)
            if not (line := found.get("error")):
                found["of_peak"] = found["tokens_a_second"] * job.flops_a_token / rate
                line = f"{found['tokens_a_second']:9,.0f}{found['of_peak']:9.1%}{found['peak_gb']:9.1f}"
            results.append({"job": name, "shape": job.shape, "way": way, **found})
            arguments.output.write_text(json.dumps(about | {"results": results}, indent=1))
            print(f"{name:8}{way:24}{line}", flush=True)
    return int(any("error" in each for each in results if each["way"] == "hfrecipes"))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
