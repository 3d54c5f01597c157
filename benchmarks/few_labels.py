"""The labelling loop on Banking77: the training file is the pool, and its true labels stand in for the user.

python -m benchmarks.few_labels DATA/banking77 FOLDER [--seeds 0 1 2] [--random]

Each round runs `hfrecipes run` and `hfrecipes audit --next 77`. With --random the labelled rows are drawn, not chosen.
"""

import argparse
import contextlib
import csv
import io
import random
import shutil
from pathlib import Path
from statistics import fmean

import hfrecipes
from hfrecipes.cli import main as command_line
from hfrecipes.errors import UserError

SHOWN = (0, 154, 385, 770)
A_ROUND = 77


def read(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def write(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def command(*words):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        status = command_line(list(map(str, words)))
    assert not status, errors.getvalue()


def rounds(pool, truth, labels, folder, seed, count, each=A_ROUND):
    """Yields the number of rows asked for so far, and the run. A row whose truth is None is left empty."""
    folder.mkdir(parents=True)
    (folder / "labels.txt").write_text("\n".join(labels), encoding="utf-8")
    sheet = write(folder / "pool.csv", [{"id": at, "text": text} for at, text in enumerate(pool)])
    for number in range(count + 1):
        run = folder / f"run-{number}"
        command("run", "classify", "--data", sheet, "--labels", folder / "labels.txt", "--output", run, f"seed={seed}")
        yield number * each, hfrecipes.load(run)
        if number < count:
            sheet = folder / f"sheet-{number + 1}.csv"
            command("audit", run, "--output", sheet, "--next", each)
            rows = read(sheet)
            write(sheet, [row | {"label": truth[int(row["id"])]} if row["label_next"] else row for row in rows])
            shutil.rmtree(run / "model")


def drawn(pool, truth, labels, folder, seed):
    folder.mkdir(parents=True)
    order = random.Random(seed).sample(range(len(pool)), len(pool))
    for count in SHOWN[1:]:
        rows = [{"text": pool[at], "label": truth[at] if place < count else ""} for place, at in enumerate(order)]
        data = write(folder / f"{count}.csv", rows)
        yield count, hfrecipes.run("classify", data, labels=labels, output=folder / f"run-{count}", disable_tqdm=True)


def judge(run, test):
    texts, truth = [row["text"] for row in test], [row["category"] for row in test]
    try:
        answers, knows = run.generate(texts, precision=0.95, batch_size=128), True
    except UserError:
        answers, knows = run.generate(texts, batch_size=128), False
    right = [answer.output == label for answer, label in zip(answers, truth, strict=True)]
    line = f"test {fmean(right):.1%}"
    if estimate := run.metrics.get("estimate"):
        low, high = estimate["interval"]
        inside = "inside" if low <= fmean(right) <= high else "OUTSIDE"
        line += f", {inside} its own {estimate['value']:.1%} ({low:.1%} to {high:.1%})"
    sure = [is_right for is_right, answer in zip(right, answers, strict=True) if answer.status == "ok"]
    line += (
        f", --precision 0.95 answers {len(sure) / len(test):.0%}, {fmean(sure):.1%} rightly" if knows else ", too few"
    )
    return fmean(right), line


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--random", action="store_true")
    options = parser.parse_args()
    train, test = read(options.data / "train.csv"), read(options.data / "test.csv")
    pool, truth = [row["text"] for row in train], [row["category"] for row in train]
    accuracies = {}
    for seed in options.seeds:
        given = pool, truth, sorted(set(truth)), options.folder / f"seed-{seed}", seed
        for count, run in drawn(*given) if options.random else rounds(*given, SHOWN[-1] // A_ROUND):
            if count in SHOWN:
                accuracy, line = judge(run, test)
                accuracies.setdefault(count, []).append(accuracy)
                print(f"seed {seed}, {count} labels: {line}", flush=True)
    print({count: f"{fmean(each):.1%}" for count, each in accuracies.items()})


if __name__ == "__main__":
    main()
