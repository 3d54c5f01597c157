"""Scores a run of `tag` on a CoNLL file with seqeval's strict mode, beside the run's own figure.

python benchmarks/tagging_seqeval.py RUN FILE
"""

import itertools
import json
import re
import sys
from pathlib import Path

from seqeval.metrics import f1_score
from seqeval.scheme import IOB2

import hfrecipes


def main(folder: str, file: str) -> None:
    blocks = re.split(r"\n\s*\n", Path(file).read_text(encoding="utf-8").strip())
    sentences = [list(zip(*(line.split("\t") for line in block.split("\n")), strict=True)) for block in blocks]
    run, said = hfrecipes.load(folder), []
    found = run.generate([{"tokens": list(tokens)} for tokens, _ in sentences], batch_size=32)
    for (tokens, _), each in zip(sentences, found, strict=True):
        starts, tags = list(itertools.accumulate([0, *(len(token) + 1 for token in tokens)])), ["O"] * len(tokens)
        for span in json.loads(each.output):
            first, last = starts.index(span["start"]), starts.index(span["end"] + 1)
            tags[first:last] = [f"B-{span['label']}"] + [f"I-{span['label']}"] * (last - first - 1)
        said.append(tags)
    theirs = f1_score([list(tags) for _, tags in sentences], said, mode="strict", scheme=IOB2)
    print(f"seqeval {theirs:.6f}, the run {run.metrics['tuned']['f1']:.6f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
