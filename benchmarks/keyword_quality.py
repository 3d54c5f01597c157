"""Compares a keywords2text run's default search with 4 free beams, and where each puts the keywords.

python benchmarks/keyword_quality.py runs/commongen DATA/commongen/dev.jsonl
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import hfrecipes
from hfrecipes.language.keywords import position
from hfrecipes.metrics.text import Output, text_metric


def by_third(texts: Sequence[str], keywords: Sequence[Sequence[str]]) -> str:
    """The share of the keywords that fall in each third of their sentence."""
    places = [position(text, word) for text, words in zip(texts, keywords, strict=True) for word in words]
    thirds = [min(2, int(3 * place)) for place in places if place is not None]
    return " / ".join(f"{thirds.count(third) / len(thirds):.0%}" for third in range(3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("file", type=Path, help="JSON Lines with `keywords` and `text`")
    parser.add_argument("--output", type=Path, help="a JSON file to write the sentences to")
    arguments = parser.parse_args()

    rows = [json.loads(line) for line in arguments.file.read_text(encoding="utf-8").splitlines()]
    pooled: dict[frozenset[str], list[str]] = {}
    for row in rows:
        pooled.setdefault(frozenset(row["keywords"]), []).append(row["text"])
    keywords = list(dict.fromkeys(tuple(row["keywords"]) for row in rows))
    references = [pooled[frozenset(words)] for words in keywords]

    run, written = hfrecipes.load(arguments.run), {}
    print(f"{len(keywords)} keyword lists")
    print(f"references: thirds {by_third([row['text'] for row in rows], [row['keywords'] for row in rows])}")
    for name, free in (("free", True), ("constrained", False)):
        outputs = run.generate([{"keywords": list(words)} for words in keywords], free=free, batch_size=32)
        written[name] = texts = [each.output for each in outputs]
        scored = list(map(Output, texts, references, keywords))
        print(
            f"{name}: bleu {text_metric('bleu', scored):.2f}, rouge_l {text_metric('rouge_l', scored):.3f}, "
            f"all_covered {text_metric('all_covered', scored):.1%}, thirds {by_third(texts, keywords)}",
            flush=True,
        )
    if arguments.output:
        arguments.output.write_text(json.dumps({"keywords": keywords, **written}, ensure_ascii=False), encoding="utf-8")


if __name__ == "__main__":
    main()
