"""Training and decoding on an idle machine and with half its cores busy, with our threads' defaults and libgomp's.

python benchmarks/busy_cores.py [SPINS ...]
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

    idle = [mean_seconds(step), mean_seconds(decode)]
    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range((os.cpu_count() or 2) // 2)]
    try:
        busy = [mean_seconds(step), mean_seconds(decode)]
    finally:
        for other in others:
            other.kill()
    figures = zip(("step", "decoding"), idle, busy, strict=True)
    print(
        f"GOMP_SPINCOUNT={os.environ['GOMP_SPINCOUNT']}:",
        "; ".join(f"{name} {alone:.3f} s idle, {beside / alone:.1f}x busy" for name, alone, beside in figures),
    )


if __name__ == "__main__":
    if sys.argv[1:] == ["--work"]:
        work()
    else:
        for spins in ["300000", *(sys.argv[1:] or [None])]:
            settings = {"GOMP_SPINCOUNT": spins} if spins else {}
            subprocess.run([sys.executable, __file__, "--work"], env=os.environ | settings, check=True)
