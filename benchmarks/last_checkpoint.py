"""What a small file loses by keeping its last checkpoint, against the best that hindsight could pick.

python benchmarks/last_checkpoint.py DATA FOLDER

Each epoch is scored on 800 rows of the public test file, or on a sample's held-out rows.
No way of picking could beat the best of those figures.
"""

import argparse
from pathlib import Path

import hfrecipes
from hfrecipes.runs.folder import RunFolder

SMALL = "sentence-transformers/all-MiniLM-L6-v2"
JOBS = {
    "coherence": ("coherence", None, None, "order_accuracy", {}),
    "next_sentence": ("next_sentence", None, None, "mrr", {}),
    "banking77": ("classify", "banking77/train.csv", "banking77/test.csv", "accuracy", {"data.limit": 770}),
    "sst2": ("classify", "sst2/train.tsv", "sst2/dev.tsv", "accuracy", {"data.limit": 1000}),
    "wnut17": ("tag", "wnut17/train.conll", "wnut17/dev.conll", "f1", {"data.limit": 500, "num_train_epochs": 6}),
}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=SMALL)
    options = parser.parse_args()
    for name, (recipe, train, test, metric, settings) in JOBS.items():
        settings |= {"eval_strategy": "epoch", "load_best_model_at_end": False, "metric_for_best_model": metric}
        settings |= {"data.eval_limit": 800, "bf16": False, "disable_tqdm": True, "model": options.model}
        files = {"data": options.data / train, "eval_data": options.data / test} if train else {}
        run = hfrecipes.run(recipe, output=options.folder / name, **files, **settings)
        log = [each for each in RunFolder(run.path).read_lines("log.jsonl") if "export" not in each]
        curve = [each[f"eval_{metric}"] for each in log if f"eval_{metric}" in each]
        epochs = ", ".join(f"{value:.1%}" for value in curve)
        print(f"{name}: {metric} by epoch {epochs}; the last is {max(curve) - curve[-1]:.1%} behind", flush=True)


if __name__ == "__main__":
    main()
