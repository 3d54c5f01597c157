"""Checks a run's outputs, and those of random weights, with a JSON Schema validator that hfrecipes does not use.

pip install fastjsonschema
python benchmarks/extraction_validity.py RUN
"""

import json
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import fastjsonschema
import transformers as tf

import hfrecipes

ODD = [
    "",
    "   ",
    "a table for two " * 20_000,
    "明天晚上七点，四位 🎉",
    "Столик на 5 человек",
    "حجز غدا",
    '{"a": "\\"}\x00',
    "Zoë Müller",
]


def check(name: str, run: hfrecipes.Run, rows: list, learned: dict, **options: int) -> None:
    validate, valid, invented = fastjsonschema.compile(learned["schema"]), 0, 0
    found = run.generate(rows, batch_size=32, **options)
    for row, each in zip(rows, found, strict=True):
        try:
            fields = validate(json.loads(each.output))
        except ValueError:
            continue
        valid += 1
        invented += any(fields[key] not in row["text"] for key in fields.keys() & learned["copied"])
    statuses = dict(Counter(each.status for each in found))
    print(f"{name}: {valid:,} of {len(rows):,} valid, {invented} with an invented field, {statuses}", flush=True)


def main(folder: Path) -> None:
    learned = json.loads(json.loads((folder / "model" / "config.json").read_bytes())["extraction"])
    lines = next(folder.glob("held*")).read_text(encoding="utf-8").splitlines()
    rows = [{"text": row["text"], **dict(row.get("other_columns") or ())} for row in map(json.loads, lines)]
    odd, run = [{"text": text} for text in ODD], hfrecipes.load(folder)
    check("tuned, scored rows", run, rows, learned)
    check("tuned, odd inputs", run, odd, learned)
    writes = (folder / "model" / "generation_config.json").exists()
    if writes:
        check("tuned, 5 new tokens", run, rows[:200] + odd, learned, max_new_tokens=5)
    with tempfile.TemporaryDirectory() as name:
        copy = shutil.copytree(folder, Path(name, "run"), ignore=shutil.ignore_patterns("checkpoints"))
        config = tf.AutoConfig.from_pretrained(copy / "model")
        model = getattr(tf, config.architectures[0])(config)
        if writes:
            model.generation_config = tf.GenerationConfig.from_pretrained(copy / "model")
        model.save_pretrained(copy / "model")
        check("random weights", hfrecipes.load(copy), rows[:200] + odd, learned)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
