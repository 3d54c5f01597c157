"""Cuts a raw WikiText file into JSON Lines, with an article or a paragraph on each line.

python benchmarks/wikitext_articles.py DATA/wikitext-2-raw/wiki.valid.raw > valid.jsonl
"""

import argparse
import json
import re
from pathlib import Path


def articles(path: Path) -> list[str]:
    """A title is a level-one heading between blank lines. A table's legend can look like one, but has no gaps."""
    parts = re.split(r"(?:^| ?\n) \n = [^=\n]+ = \n \n", "\n" + path.read_text(encoding="utf-8"))
    return [part for part in parts if part.strip()]


def paragraphs(path: Path) -> list[str]:
    lines = path.read_text(encoding="utf-8").splitlines()
    return [line.strip() for line in lines if line.strip() and not line.startswith(" = ")]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--paragraphs", action="store_true")
    arguments = parser.parse_args()
    for text in (paragraphs if arguments.paragraphs else articles)(arguments.file):
        print(json.dumps({"text": text}))
