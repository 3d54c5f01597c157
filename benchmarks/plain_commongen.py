"""The baseline for keywords2text: t5-small on CommonGen with a plain Seq2SeqTrainer, and nothing from hfrecipes.

The data folder holds train.jsonl, whose rows have `keywords` and `text`, and dev.jsonl, whose rows have `keywords`
and either `text` or a list of `references`.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import sacrebleu
import torch
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    set_seed,
)

Row = dict[str, Any]


def read(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines() if line.strip()]


def prompt(keywords: list[str]) -> str:
    return "Write a sentence with: " + ", ".join(keywords)


def train(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, rows: list[Row], seed: int, bf16: bool) -> None:
    examples = [dict(tokenizer(prompt(row["keywords"]), text_target=row["text"])) for row in rows]
    with tempfile.TemporaryDirectory() as folder:
        arguments = Seq2SeqTrainingArguments(
            output_dir=folder,
            num_train_epochs=1,
            per_device_train_batch_size=32,
            learning_rate=5e-4,
            bf16=bf16,
            use_cpu=not torch.cuda.is_available(),
            seed=seed,
            save_strategy="no",
            logging_steps=50,
            report_to="none",
        )
        collator = DataCollatorForSeq2Seq(tokenizer, model=model)
        Seq2SeqTrainer(model=model, args=arguments, train_dataset=examples, data_collator=collator).train()
    model.config.use_cache = True


def score(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, rows: list[Row]) -> float:
    references: dict[str, list[str]] = {}
    for row in rows:
        references.setdefault(prompt(row["keywords"]), []).extend(row.get("references") or [row["text"]])
    prompts, outputs = list(references), []
    model.eval()
    for start in range(0, len(prompts), 32):
        inputs = tokenizer(prompts[start : start + 32], padding=True, return_tensors="pt").to(model.device)
        ids = model.generate(**inputs, num_beams=4, no_repeat_ngram_size=3, max_new_tokens=32)
        outputs += tokenizer.batch_decode(ids, skip_special_tokens=True)
    most = max(map(len, references.values()))
    streams: list[list] = [[texts[i] if i < len(texts) else None for texts in references.values()] for i in range(most)]
    return sacrebleu.corpus_bleu(outputs, streams, lowercase=True).score


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with train.jsonl and dev.jsonl")
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--rows", type=int, default=8000, help="random training rows")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bf16", action="store_true", help="train under bf16 autocast")
    parser.add_argument("--save", type=Path, help="a folder for the tuned model")
    parser.add_argument("--no-score", action="store_true", help="do not read or score dev.jsonl")
    args = parser.parse_args()

    set_seed(args.seed)
    rows = read(args.data / "train.jsonl")
    rows = random.Random(args.seed).sample(rows, min(args.rows, len(rows)))
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForSeq2SeqLM.from_pretrained(args.model)
    started = time.perf_counter()
    train(model, tokenizer, rows, args.seed, args.bf16)
    result = {"rows": len(rows), "train_seconds": round(time.perf_counter() - started, 1)}
    if args.save:
        model.save_pretrained(args.save)
        tokenizer.save_pretrained(args.save)
    if not args.no_score:
        result["bleu"] = round(score(model, tokenizer, read(args.data / "dev.jsonl")), 2)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
