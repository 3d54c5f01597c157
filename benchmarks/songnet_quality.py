"""Trains SongNet on Song ci, and sets what it writes in the forms of held-out poems beside those poems.

python benchmarks/songnet_quality.py DATA/songci/songci.jsonl --work runs/songci [--gpt]

--gpt adds a GPT of the same size and steps. It reads the tune's name and then the poem, so the name is all that it
knows of the form. Runs that the work folder already has are reused.
"""

import argparse
import json
import random
import subprocess
import sys
from pathlib import Path

import hfrecipes
from hfrecipes.research.songnet import metrics as ci
from hfrecipes.research.songnet.metrics import integrity, load_judge
from hfrecipes.research.songnet.patterns import LOST, MARKS, as_sentences, split_lines

HELD_OUT = 300


def copied(poems: list[list[str]], known: set[str]) -> float:
    """The share of the lines of four characters or more that stand in a training poem."""
    lines = [line[:-1] for poem in poems for line in poem if len(line) > 4]
    return sum(line in known for line in lines) / len(lines)


def read_poems(path: Path) -> list[dict]:
    """Whole poems, each once."""
    poems = {}
    for line in path.read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        text = "".join(row["lines"])
        lines = split_lines(text)
        if lines and LOST not in text and lines[-1][-1] in MARKS:
            poems[text] = {"tune": row["tune"], "lines": lines, "text": f"{row['tune']}\n{as_sentences(lines)}"}
    return list(poems.values())


def train(recipe: str, work: Path, settings: list[str]) -> hfrecipes.Run:
    folder = work / recipe
    if not (folder / "model").exists():
        data = ["--data", str(work / "train.jsonl"), "--eval-data", str(work / "watch.jsonl")]
        command = [sys.executable, "-m", "hfrecipes", "run", recipe, *data, "--output", str(folder), *settings]
        subprocess.run(command, stdout=sys.stderr, check=True)
    return hfrecipes.load(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--work", type=Path, default=Path("runs/songci"))
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--poems", type=int, default=100, choices=range(1, HELD_OUT + 1), metavar="N")
    parser.add_argument("--gpt", action="store_true")
    arguments = parser.parse_args()

    poems = read_poems(arguments.file)
    random.Random(0).shuffle(poems)
    held_out, rest = poems[: arguments.poems], poems[HELD_OUT:]
    arguments.work.mkdir(parents=True, exist_ok=True)
    for name, rows in {"watch": rest[:32], "train": rest[32:]}.items():
        lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        (arguments.work / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")

    # Three SongNet layers have the weights of four GPT layers, for their attention to the template.
    shared = [f"max_steps={arguments.steps}", "per_device_train_batch_size=16"]
    songnet, options = train("songnet", arguments.work, shared), {"seed": 0, "batch_size": 50}
    forms = [{"tune": row["tune"], "lines": row["lines"]} for row in held_out]
    references = [row["lines"] for row in held_out]
    outputs = {
        "reference": references,
        "songnet free": [each.output.split() for each in songnet.generate(forms, free=True, **options)],
        "songnet": [each.output.split() for each in songnet.generate(forms, **options)],
    }
    if gpt := arguments.gpt and train("pretrain_gpt", arguments.work, shared):
        options |= {"top_k": 32, "top_p": 1.0, "temperature": 1.0, "max_new_tokens": 300}
        by_name = gpt.generate([row["tune"] + "\n" for row in held_out], **options)
        outputs["pretrain_gpt"] = [split_lines(each.output) for each in by_name]
    table, known = {}, {line[:-1] for row in rest[32:] for line in row["lines"]}
    for name, written in outputs.items():
        table[name] = ci.format_f1(written, references) | ci.rhyme_f1(written, references) | ci.distinct(written)
        table[name]["lines_copied"] = copied(written, known)
        if gpt:
            texts = [f"{row['tune']}\n{as_sentences(lines)}" for row, lines in zip(held_out, written, strict=True)]
            table[name]["integrity"] = integrity(*load_judge(str(gpt.path)), texts)
    print(f"{'':18}", *(f"{name:>13}" for name in table))
    for metric in table["songnet"]:
        print(f"{metric:18}", *(f"{values[metric]:13.3f}" for values in table.values()))
    for run in filter(None, (songnet, gpt)):
        weights = load_judge(str(run.path))[0].num_parameters()
        print(f"{run.path.name}: {weights:,} weights, {run.metrics['train']}")
    for name, written in outputs.items():
        print(f"{name}, {held_out[0]['tune']}: {''.join(written[0])}")


if __name__ == "__main__":
    main()
