"""Whether pre-training helps a later task: `classify` from random weights, after `mlm` and after `electra`.

python benchmarks/electra_transfer.py DATA/banking77 FOLDER

All three are the `electra` recipe's encoder, from the same first weights. Pre-training reads the texts of Banking77's
training file without their labels. The classifiers get 20 labelled rows an intent, and are scored on the test file.
So that the baseline is at its best, it also starts from transformers' own first weights, and takes a second rate.
"""

import argparse
import csv
import random
import shutil
import subprocess
import sys
from pathlib import Path

import transformers as tf

import hfrecipes

MLM_STEPS = 1.3
"""For each of ELECTRA's, which also runs its generator. The times are printed."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=1500)
    arguments = parser.parse_args()
    folder = arguments.folder
    folder.mkdir(parents=True, exist_ok=True)

    def run(recipe: str, name: str, data: list[dict], **settings: object) -> hfrecipes.Run:
        if (folder / name / "model").exists():
            return hfrecipes.load(folder / name)
        return hfrecipes.run(recipe, data, output=folder / name, disable_tqdm=True, **settings)

    with (arguments.data / "train.csv").open(encoding="utf-8", newline="") as file:
        rows = [{"text": row["text"], "label": row["category"]} for row in csv.DictReader(file)]
    texts, rng = [{"text": row["text"]} for row in rows], random.Random(0)
    intents = sorted({row["label"] for row in rows})
    labelled = [row for intent in intents for row in rng.sample([row for row in rows if row["label"] == intent], 20)]

    shared = {"per_device_train_batch_size": 32, "objective.max_length": 128, "data.eval_size": 200}
    starts = {"random": run("electra", "random", texts, max_steps=1, learning_rate=1e-12, **shared)}
    starts["electra"] = run("electra", "electra", texts, max_steps=arguments.steps, **shared)
    steps = round(MLM_STEPS * arguments.steps)
    starts["mlm"] = run("mlm", "mlm", texts, model=folder / "random", max_steps=steps, learning_rate=2e-3, **shared)

    for name in ("electra", "mlm"):
        print(f"{name}: {starts[name].metrics['train']['seconds']:.0f} s of pre-training")
    plain = shutil.copytree(folder / "random" / "model", folder / "plain", dirs_exist_ok=True)
    tf.set_seed(0)
    tf.AutoModelForPreTraining.from_config(tf.AutoConfig.from_pretrained(plain)).save_pretrained(plain)

    tuning = {"eval_data": arguments.data / "test.csv", "num_train_epochs": 15, "load_best_model_at_end": False}
    tuning |= {"eval_strategy": "no", "objective.head": "random"}
    cases = {f"{name}-tuned": (name, 1e-3) for name in (*starts, "plain")}
    cases |= {f"{name}-slowly": (name, 3e-4) for name in ("random", "plain")}
    scores = {}
    for name, (start, rate) in cases.items():
        metrics = run("classify", name, labelled, model=folder / start, learning_rate=rate, **tuning).metrics
        scores[name] = metrics["tuned"]["accuracy"]
        print(f"{name}: accuracy {scores[name]:.3f}, TF-IDF {metrics['base']['tfidf_accuracy']:.3f}", flush=True)
    best = max((name for name in cases if name.startswith(("random", "plain"))), key=scores.get)
    for other in (best, "mlm-tuned"):
        command = ["compare", str(folder / other), str(folder / "electra-tuned")]
        subprocess.run([sys.executable, "-m", "hfrecipes", *command], check=True)


if __name__ == "__main__":
    main()
