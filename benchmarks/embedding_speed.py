"""Trains on the same pairs with hfrecipes and with sentence-transformers, and compares their losses and vectors.

python benchmarks/embedding_speed.py DATA/xquad/en.jsonl [MODEL]
"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer import losses

import hfrecipes

BATCH, STEPS = 32, 7


def theirs(model: str, rows: list[dict], folder: str, loss: type, **options: int) -> float:
    encoder = SentenceTransformer(model)
    arguments = SentenceTransformerTrainingArguments(
        folder, per_device_train_batch_size=BATCH, max_steps=STEPS, save_strategy="no", disable_tqdm=True
    )
    trainer = SentenceTransformerTrainer(encoder, arguments, Dataset.from_list(rows), loss=loss(encoder, **options))
    began = time.perf_counter()
    trainer.train()
    return time.perf_counter() - began


def main(file: str, model: str = "sentence-transformers/all-MiniLM-L6-v2") -> None:
    every = map(json.loads, Path(file).read_text(encoding="utf-8").splitlines())
    rows = list({row["passage"]: {"query": row["question"], "passage": row["passage"]} for row in every}.values())
    rows = random.Random(0).sample(rows, BATCH * STEPS)
    with tempfile.TemporaryDirectory() as folder:
        settings = {"max_steps": STEPS, "eval_strategy": "no", "save_strategy": "no", "disable_tqdm": True}
        settings["per_device_eval_batch_size"] = 16  # The loss is over a batch's passages.
        run = hfrecipes.run("embed", rows, eval_data=rows[:16], model=model, output=Path(folder, "run"), **settings)
        ours, tuned = run.metrics["train"]["seconds"], SentenceTransformer(str(run.path / "model")).eval()
        texts = [[row[name] for row in rows[:16]] for name in ("query", "passage")]
        loss = losses.MultipleNegativesRankingLoss(tuned)(list(map(tuned.preprocess, texts)), None).item()
        gap = np.abs([json.loads(each.output) for each in run.generate(texts[1])] - tuned.encode(texts[1])).max()
        print(f"loss {run.metrics['tuned']['loss']:.6f}, theirs {loss:.6f}; vectors differ by {gap:.1e}")
        plain = theirs(model, rows, folder, losses.MultipleNegativesRankingLoss)
        cached = theirs(model, rows, folder, losses.CachedMultipleNegativesRankingLoss, mini_batch_size=8)
    print(f"hfrecipes {ours:.1f} s: {plain / ours:.2f}× their plain loss, and {cached / ours:.2f}× their cached one")


if __name__ == "__main__":
    main(*sys.argv[1:])
