"""Training and decoding on an idle machine and with half its cores busy, with our threads' defaults and libgomp's.

python benchmarks/busy_cores.py

The contestants take short turns, so that a change in the machine's speed meets them all alike.
"""

import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict

import psutil

TURNS = 60


def work() -> None:
    import hfrecipes  # noqa: F401 - It sets the defaults.

    # isort: split
    import torch
    import transformers as tf

    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    encoder = tf.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").train()
    writer = tf.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    optimizer, ids = torch.optim.AdamW(encoder.parameters(), fused=True), torch.randint(1000, 9000, (16, 24))

    def step() -> None:
        encoder(ids).pooler_output.sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    def decode() -> None:
        writer.generate(ids[:8], min_new_tokens=6, max_new_tokens=6)

    def seconds(job) -> float:
        began = time.perf_counter()
        job()
        return time.perf_counter() - began

    for _ in sys.stdin:
        print(seconds(step), seconds(decode), flush=True)


def turn(worker: psutil.Popen) -> list[float]:
    print(file=worker.stdin, flush=True)
    found = list(map(float, worker.stdout.readline().split()))
    time.sleep(0.05)  # Until its threads have stopped spinning.
    return found


def main(started: list[psutil.Popen]) -> None:
    def start(*words: str, **settings: str) -> psutil.Popen:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        started.append(psutil.Popen([sys.executable, *words], env=os.environ | settings, **pipes))
        return started[-1]

    def worker(**settings: str) -> psutil.Popen:
        turn(start(__file__, "--work", **settings))
        return started[-1]

    workers = {"libgomp's": worker(GOMP_SPINCOUNT="300000"), "ours": worker()}
    others = [start("-c", "while True: pass") for _ in range((os.cpu_count() or 2) // 2)]
    times = defaultdict(list)
    for number in range(TURNS):
        for load, signal in (("idle", psutil.Popen.suspend), ("busy", psutil.Popen.resume)):
            for other in others:
                signal(other)
            for name in sorted(workers, reverse=bool(number % 2)):
                times[name, load].append(turn(workers[name]))
    print("Against libgomp's when idle: the median of the turns' ratios, and its 95% interval.")
    for (name, load), own in sorted(times.items()):
        shown = []
        for at, job in enumerate(("step", "decoding")):
            ratios = sorted(a[at] / b[at] for a, b in zip(own, times["libgomp's", "idle"], strict=True))
            outside = round(TURNS / 2 - TURNS**0.5) - 1
            shown.append(f"{job} {statistics.median(ratios):.2f} ({ratios[outside]:.2f} to {ratios[~outside]:.2f})")
        print(f"{name}, {load}:", "; ".join(shown))


if __name__ == "__main__" and sys.argv[1:] == ["--work"]:
    work()
elif __name__ == "__main__":
    processes: list[psutil.Popen] = []
    try:
        main(processes)
    finally:
        for process in processes:
            process.kill()
