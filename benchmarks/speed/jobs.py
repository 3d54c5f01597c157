"""The jobs of the speed benchmark: their rows, their tokens, and the arithmetic that they need."""

import csv
import itertools
import json
import random
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from transformers.pytorch_utils import Conv1D

SAMPLES = Path(__file__).resolve().parents[2] / "recipes" / "samples"
_SAMPLE = {"wikitext": "stories.jsonl", "commongen": "keywords.jsonl", "e2e": "scenes.jsonl"}
LONGEST = 256
TAGS = ["O", *(f"{mark}-{name}" for name in ("date", "time", "people", "first_name", "last_name") for mark in "BI")]


@dataclass(frozen=True)
class Job:
    recipe: str
    model: str
    data: str
    batch: int
    rate: float
    steps: int
    lora: bool = False
    held_out: int = 24
    seed: int = 42

    @property
    def kind(self) -> str:
        return {"mlm": "masked", "keywords2text": "seq2seq", "tag": "tagger"}.get(self.recipe, "causal")

    @property
    def auto_class(self) -> Any:
        classes = {"masked": tf.AutoModelForMaskedLM, "seq2seq": tf.AutoModelForSeq2SeqLM}
        classes["tagger"] = tf.AutoModelForTokenClassification
        return classes.get(self.kind, tf.AutoModelForCausalLM)


JOBS = {
    "causal_lm": Job("causal_lm", "distilbert/distilgpt2", "wikitext", 8, 5e-5, 8),
    "mlm": Job("mlm", "distilbert/distilbert-base-uncased", "wikitext", 8, 5e-5, 8, held_out=96),
    "keywords2text": Job("keywords2text", "google-t5/t5-small", "commongen", 32, 5e-4, 12, held_out=160),
    "text2text": Job("text2text", "distilbert/distilgpt2", "e2e", 16, 5e-5, 8),
    "lora": Job("causal_lm", "HuggingFaceTB/SmolLM2-135M", "wikitext", 8, 2e-4, 4, lora=True),
}


def read_lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def read_rows(job: Job, folder: Path | None, tokenizer: Any, count: int) -> tuple[list[dict], list[dict]]:
    """Random rows to hold out and to train on. Paragraphs are cut, so that each is one example for everyone."""
    if folder is None:
        rows = read_lines(SAMPLES / _SAMPLE[job.data])
    elif job.data == "wikitext":
        lines = (folder / "wikitext-2-raw" / "wiki.valid.raw").read_text(encoding="utf-8").splitlines()
        rows = [{"text": line.strip()} for line in lines if line.strip() and not line.startswith(" = ")]
    elif job.data == "commongen":
        rows = read_lines(folder / "commongen" / "train.jsonl")
    elif job.data == "restaurant8k":
        rows = list({row["text"]: tagged(row) for row in read_lines(folder / job.data / "train.jsonl")}.values())
    else:
        with (folder / "e2e" / "devset.csv").open(encoding="utf-8", newline="") as file:
            rows = [{"source": row["mr"].strip(), "target": row["ref"].strip()} for row in csv.DictReader(file)]
    random.Random(0).shuffle(rows)
    held_out = min(job.held_out, len(rows) // 2)
    held_out, rest = rows[:held_out], rows[held_out:]
    rest = (rest * -(-count // len(rest)))[:count]
    for row in held_out + rest if job.data == "wikitext" else []:
        offsets = tokenizer(row["text"], add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
        row["text"] = row["text"][: offsets[: LONGEST - 4][-1][1]]
    return held_out, rest


def tagged(row: dict) -> dict:
    """A row of RESTAURANTS-8K as words and their tags."""
    words = list(re.finditer(r"\w+|\S", row["text"]))
    tags = ["O"] * len(words)
    for name, value in row["fields"].items():
        if value and (start := row["text"].find(value)) >= 0:
            inside = [at for at, word in enumerate(words) if start <= word.start() < start + len(value)]
            for at in inside:
                tags[at] = f"{'B' if at == inside[0] else 'I'}-{name}"
    return {"tokens": [word[0] for word in words], "tags": tags}


def encode(job: Job, row: dict, tokenizer: Any) -> dict:
    """The same tokens and labels as the recipe's."""
    if job.kind == "tagger":
        inputs = tokenizer(row["tokens"], is_split_into_words=True)
        pairs = itertools.pairwise([None, *inputs.word_ids()])
        labels = [-100 if word in (None, before) else TAGS.index(row["tags"][word]) for before, word in pairs]
        return {**inputs, "labels": labels}
    if job.kind == "masked":
        return dict(tokenizer(row["text"]))
    if job.kind == "seq2seq":
        return dict(tokenizer("Write a sentence with: " + ", ".join(row["keywords"]), text_target=row["text"]))
    prompt = tokenizer(row["source"] + "\n")["input_ids"] if "source" in row else []
    target = [*tokenizer(row.get("target") or row["text"])["input_ids"], tokenizer.eos_token_id]
    return {"input_ids": prompt + target, "labels": [-100] * len(prompt) + target}


def collator(job: Job, tokenizer: Any, seed: int | None = None) -> Any:
    if job.kind == "tagger":
        return tf.DataCollatorForTokenClassification(tokenizer)
    if job.kind == "masked":
        return tf.DataCollatorForLanguageModeling(tokenizer, seed=seed)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tf.DataCollatorForSeq2Seq(tokenizer)


@torch.no_grad()
def held_out_loss(model: Any, job: Job, folder: Path) -> float:
    """By the model's own `forward`, with the same masks for everyone."""
    tokenizer = tf.AutoTokenizer.from_pretrained(job.model)
    model, collate = model.eval().to("cuda" if torch.cuda.is_available() else "cpu"), collator(job, tokenizer, seed=1)
    total, count = 0.0, 0
    for row in read_lines(folder / "held_out.jsonl"):
        batch = collate([encode(job, row, tokenizer)]).to(model.device)
        logits, labels = model(**batch).logits[0].float(), batch["labels"][0]
        logits, labels = (logits[:-1], labels[1:]) if job.kind == "causal" else (logits, labels)
        total += torch.nn.functional.cross_entropy(logits, labels, reduction="sum").item()
        count += int((labels != -100).sum())
    return total / count


@torch.no_grad()
def held_out_f1(model: Any, job: Job, folder: Path) -> float:
    """By seqeval, from the best tag of each word's first token."""
    from seqeval.metrics import f1_score

    tokenizer, rows, said = tf.AutoTokenizer.from_pretrained(job.model), read_lines(folder / "held_out.jsonl"), []
    for first in range(0, len(rows), 32):
        some = rows[first : first + 32]
        inputs = tokenizer([row["tokens"] for row in some], is_split_into_words=True, padding=True, return_tensors="pt")
        for at, best in enumerate(model.eval()(**inputs).logits.argmax(2).tolist()):
            starts = (inputs.word_to_tokens(at, word) for word in range(len(some[at]["tokens"])))
            said.append([model.config.id2label[best[each.start]] if each else "O" for each in starts])
    return f1_score([row["tags"] for row in rows], said)


def real_tokens(job: Job, examples: list[dict]) -> int:
    return sum(len(each["input_ids"]) + (len(each["labels"]) if job.kind == "seq2seq" else 0) for each in examples)


def needed_flops(job: Job, examples: list[dict], config: Any) -> float:
    """Matrix products on real tokens, with the head on labelled ones. Under LoRA, a frozen weight has no gradient."""
    with torch.device("meta"):
        model = job.auto_class.from_config(config)
    head = model.get_output_embeddings()
    layers = {name: each for name, each in model.named_modules() if isinstance(each, torch.nn.Linear | Conv1D)}
    on_output = {
        name
        for name in layers
        if name.startswith("decoder") and not name.endswith(("EncDecAttention.k", "EncDecAttention.v"))
    }
    total = 0.0
    for example in examples:
        given = len(example["input_ids"])
        labels = 0.15 * given if job.kind == "masked" else sum(label != -100 for label in example["labels"])
        products = sum(
            layer.weight.numel() * (labels if layer is head or name in on_output else given)
            for name, layer in layers.items()
        )
        pairs = {"masked": given**2, "causal": given**2 / 2, "seq2seq": given**2 + labels**2 / 2 + given * labels}
        total += (4 if job.lora else 6) * products + 12 * config.num_hidden_layers * config.hidden_size * pairs[
            job.kind
        ]
    return total
