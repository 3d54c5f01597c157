"""CPU time to answer for a text ten times as long, and to tag with ten times the labels, on tiny models.

python -m benchmarks.long_inputs
"""

import random
import tempfile
import time
from pathlib import Path

import torch

from hfrecipes.generate.engine import TorchEngine
from hfrecipes.generate.options import GenerationOptions
from tests import tiny
from tests.tasks.helpers import plan_for

WORDS = ["the", "dog", "ran", "to", "a", "park", "with", "ball", "and", "cat"]


def text_of(sentences, rng):
    return " ".join(" ".join(rng.choices(WORDS, k=10)) + "." for _ in range(sentences))


def seconds(recipe, labels, texts, model):
    spans = ([{"start": 0, "end": 3, "label": f"kind{at}"}] for at in range(labels))
    rows = [
        {"text": f"dog {at}", "label": str(at % 2), "spans": each, "query": f"dog {at}", "passage": "cat"}
        for at, each in enumerate(spans)
    ]
    task = plan_for(recipe, rows, **{"model.name": model}).task
    engine, inputs = (
        TorchEngine(task.load(torch.float32), task.spec),
        [{"text": it, "query": it} for it in texts],
    )
    times = []
    for _ in range(3):
        began = time.process_time()
        list(task.predict(engine, inputs, GenerationOptions()))
        times.append(time.process_time() - began)
    return min(times)


def main():
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        tiny.save_model("bert", Path(folder))
        for recipe in ("classify", "tag", "embed"):
            short, long = (seconds(recipe, 4, [text_of(size, rng)], folder) for size in (300, 3000))
            print(f"{recipe}: 3,000 words in {short:.2f} s, and 30,000 in {long / short:.1f} times that", flush=True)
        texts = [text_of(2, rng) for _ in range(100)]
        few, many = (10 * seconds("tag", labels, texts, folder) for labels in (50, 500))
        print(f"tag: {few:.2f} ms a row with 50 labels, and {many:.2f} ms with 500")


if __name__ == "__main__":
    main()
