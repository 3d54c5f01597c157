"""Writes small sets of sources and targets for `text2text`: NAME.jsonl to train on, and NAME_test.jsonl to score.

python benchmarks/text_pairs.py DATA FOLDER
"""

import argparse
import json
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

from small_files import read


def with_typos(text: str, rng: random.Random) -> str:
    words = text.split()
    for at, word in enumerate(words):
        if len(word) > 3 and rng.random() < 0.25:
            cut = rng.randrange(len(word) - 1)
            words[at] = word[:cut] + word[cut + 1] + word[cut] + word[cut + 2 :]
    return " ".join(words).lower()


def lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").splitlines()


def sets(data: Path, rng: random.Random) -> Iterator[tuple[str, Sequence[Sequence[str]], int, int]]:
    """Each is a name, its pairs, and how many are trained on and scored."""
    bookings = [row for row in read(data / "restaurant8k/train.jsonl") if row["fields"]]
    slots = [(row["text"], ", ".join(f"{name}: {value}" for name, value in row["fields"].items())) for row in bookings]
    yield "slots", slots, 500, 250
    questions = [(row["text"], row["category"]) for row in read(data / "banking77/train.csv")]
    yield "typos", [(with_typos(text, rng), " ".join(text.split())) for text, _ in questions], 500, 250
    some = sorted({intent for _, intent in questions})[::4]
    yield "intents", [(text.strip(), name.replace("_", " ")) for text, name in questions if name in some], 500, 250
    entries = [line.split("#")[0].strip() for line in lines(data / "cmudict/cmudict.dict") if "(" not in line]
    yield "sounds", [entry.split(" ", 1) for entry in entries], 1000, 250
    places = read(data / "e2e/devset.csv")
    yield "descriptions", [(row["mr"], row["ref"]) for row in places], 350, 150
    yield "facts", [(row["ref"], row["mr"]) for row in places], 300, 150
    tasks = read(data / "instructions/alpaca.jsonl")
    tasks = [row for row in tasks if len(row["output"]) < 300 and len(row["input"]) < 400]
    yield "instructions", [(f"{row['instruction']} {row['input']}".strip(), row["output"]) for row in tasks], 300, 60
    comments = read(data / "goemotions/train.jsonl")
    yield "emotions", [(row["text"], ", ".join(row["labels"])) for row in comments], 1000, 250
    scenes = read(data / "commongen/train.jsonl")
    yield "sentences", [(", ".join(row["keywords"]), row["text"]) for row in scenes], 500, 250
    alike = [row for row in read(data / "stsb/train.tsv") if float(row["score"]) >= 3.8]
    yield "paraphrases", [(row["sentence1"], row["sentence2"].strip()) for row in alike], 500, 250
    entailed = [row for row in read(data / "rte/train.tsv") if row["label"] == "entailment"]
    yield "conclusions", [(row["sentence1"], row["sentence2"]) for row in entailed], 400, 150
    wiki = [each.split() for line in lines(data / "wikitext-2-raw/wiki.valid.raw") for each in line.split(" . ")]
    wiki = [words for words in wiki if 18 < len(words) < 32 and "@" not in "".join(words)]
    yield "endings", [(" ".join(words[:12]), " ".join(words[12:])) for words in wiki], 500, 150
    yield "json", [(row["text"], json.dumps(row["fields"])) for row in bookings], 500, 250
    lists = [(row["ref"], row["mr"].replace("[", ": ").replace("], ", "\n").removesuffix("]")) for row in places]
    yield "lists", lists, 300, 150


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    options, rng = parser.parse_args(), random.Random(0)
    options.folder.mkdir(parents=True, exist_ok=True)
    for name, pairs, trained, scored in sets(options.data, rng):
        rows = [json.dumps({"source": source, "target": target}) + "\n" for source, target in dict(pairs).items()]
        rng.shuffle(rows)
        (options.folder / f"{name}_test.jsonl").write_text("".join(rows[:scored]), encoding="utf-8")
        (options.folder / f"{name}.jsonl").write_text("".join(rows[scored : scored + trained]), encoding="utf-8")


if __name__ == "__main__":
    main()
