"""Reproduces GPT-2's published WikiText-2 perplexity, 29.94 at window and stride 1,024.

python benchmarks/published_perplexity.py DATA/wikitext-2-raw/wiki.test.raw
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

PUBLISHED = 29.94


def as_published(raw: str) -> str:
    """The figure is for the data set's rows joined by two newlines. A row keeps its newline; a blank one is empty."""
    return "\n\n".join(line + "\n" if line.strip() else "" for line in raw.removesuffix("\n").split("\n"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    raw = parser.parse_args().file.read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder:
        joined = Path(folder) / "wiki.test.txt"
        joined.write_text(as_published(raw), encoding="utf-8", newline="")
        command = [sys.executable, "-m", "hfrecipes", "eval", "wiki_ppl", "--data", str(joined), "--json"]
        output = subprocess.run([*command, "objective.stride=1024"], stdout=subprocess.PIPE, check=True).stdout
    metrics = json.loads(output)
    gap = metrics["perplexity"] / PUBLISHED - 1
    print(f"perplexity {metrics['perplexity']:.3f}, published {PUBLISHED}, difference {gap:+.3%}")
    print(metrics["scoring"])
    return 0 if abs(gap) < 0.01 else 1


if __name__ == "__main__":
    raise SystemExit(main())
