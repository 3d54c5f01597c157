"""Training and decoding on an idle machine and with half its cores busy, with our threads' defaults and libgomp's.

python benchmarks/busy_cores.py
"""

import os
import subprocess
import sys
import time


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

    def mean_seconds(job) -> float:
        job()
        began, count = time.perf_counter(), 0
        while time.perf_counter() - began < 5:
            job()
            count += 1
        return (time.perf_counter() - began) / count

    print(mean_seconds(step), mean_seconds(decode))


def timed(settings: dict[str, str], busy_cores: int) -> list[float]:
    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(busy_cores)]
    try:
        return list(
            map(float, subprocess.check_output([sys.executable, __file__, "--work"], env=os.environ | settings).split())
        )
    finally:
        for other in others:
            other.kill()


if __name__ == "__main__" and sys.argv[1:] == ["--work"]:
    work()
elif __name__ == "__main__":
    for name, settings in {"libgomp's": {"GOMP_SPINCOUNT": "300000"}, "ours": {}}.items():
        figures = zip(
            ("step", "decoding"), timed(settings, 0), timed(settings, (os.cpu_count() or 2) // 2), strict=True
        )
        print(f"{name}:", "; ".join(f"{job} {idle:.3f} s idle, {busy / idle:.1f}x busy" for job, idle, busy in figures))
