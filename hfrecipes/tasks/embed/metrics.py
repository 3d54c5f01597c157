"""Judges a model by searching all of the scored passages for each scored query."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer

from hfrecipes.data.spec import Row
from hfrecipes.tasks.evaluator import SHOWN_MISTAKES, Baseline, BaselineInputs, Case, Errors, Evaluator, Mistake

TOP = 10
_K1, _B = 1.2, 0.75  # Lucene's.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")

_SHOWN = 300
"""Characters of a passage."""
_FOUND = re.compile(r"rank ([\d, ]+) of \d+; first: (.*)", re.DOTALL)


def ranks_of(scores: np.ndarray, right: Collection[int]) -> list[int]:
    """Counted from 1. A passage that ties with others stands in their middle."""
    wrong = np.delete(scores, list(right))
    above = (int((~(wrong <= scores[at])).sum() + (wrong == scores[at]).sum() // 2) for at in right)
    return [count + place for place, count in enumerate(sorted(above), 1)]


def ranking_figures(ranks: Sequence[int]) -> dict[str, float]:
    found = [rank for rank in ranks if rank <= TOP]
    best = sum(1 / math.log2(rank + 1) for rank in range(1, min(TOP, len(ranks)) + 1))
    ndcg = sum(1 / math.log2(rank + 1) for rank in found) / best
    return {"mrr": 1 / ranks[0], "ndcg_at_10": ndcg, "recall_at_10": len(found) / len(ranks)}


def bm25_scores(queries: Sequence[str], passages: Sequence[str]) -> Iterator[np.ndarray]:
    """Each passage's score, for one query after another (Robertson and Zaragoza 2009)."""
    counter = CountVectorizer(analyzer=lambda text: _WORD.findall(text.casefold()) or [""])
    counts = counter.fit_transform(passages).astype(float).tocoo()
    lengths, having = np.asarray(counts.sum(1))[:, 0], np.bincount(counts.col)
    rarity = np.log(1 + (len(passages) - having + 0.5) / (having + 0.5))
    damping = _K1 * (1 - _B + _B * lengths / lengths.mean())
    counts.data = rarity[counts.col] * counts.data / (counts.data + damping[counts.row])
    by_word = counts.T.tocsr()
    return ((query @ by_word).toarray()[0] for query in counter.transform(queries))


@dataclass
class Corpus:
    passages: list[str]
    vectors: np.ndarray | None = None
    """The predictor fills them in for the first query."""


@dataclass(frozen=True)
class Search:
    """It goes with a query, as the row's `_search`. The output is then where the right passages stand."""

    corpus: Corpus
    right: set[int] = field(default_factory=set)

    def output(self, scores: np.ndarray) -> str:
        ranks, first = ", ".join(map(str, ranks_of(scores, self.right))), self.corpus.passages[int(scores.argmax())]
        return f"rank {ranks} of {len(scores)}; first: {first[:_SHOWN]}"


def negatives_of(row: Row) -> list[str]:
    given = row.get("negatives") or []
    return [given] if isinstance(given, str) else [str(each) for each in given if each]


def _ranks(output: str) -> list[int]:
    found = _FOUND.fullmatch(output)
    return [int(rank) for rank in found[1].split(",")] if found else [2**31]


@dataclass(frozen=True, kw_only=True)
class RetrievalEvaluator(Evaluator):
    wanted: Sequence[str] = ("ndcg_at_10", "mrr", "recall_at_10")

    def cases(self, rows: Iterable[Row]) -> list[Case]:
        """One for each query, whose passages are all right."""
        numbers, cases, corpus = dict[str, int](), dict[str, Case](), Corpus([])
        for row in rows:
            own, *_ = [numbers.setdefault(text, len(numbers)) for text in (row["passage"], *negatives_of(row))]
            case = cases.setdefault(row["query"], Case(row | {"_search": Search(corpus)}, row["query"], []))
            case.row["_search"].right.add(own)
            case.references.append(row["passage"])
        corpus.passages += numbers
        return list(cases.values())

    def wanted_metrics(self, cases: Sequence[Case], outputs: Sequence[str], prefix: str = "") -> dict[str, float]:
        each = [ranking_figures(_ranks(output)) for output in outputs]
        return {prefix + name: fmean(one[name] for one in each) for name in self.wanted}

    def default_primary(self, cases: Sequence[Case]) -> str:
        return self.wanted[0]

    def countable(self) -> list[str]:
        return list(self.wanted)

    def counts(self, name: str, cases: Sequence[Case], outputs: Sequence[str]) -> list[list[float]]:
        return [[ranking_figures(_ranks(output))[name], 1.0] for output in outputs]

    def picks_checkpoint(self, examples: int) -> bool:
        return True

    def baselines(self, known: BaselineInputs, cases: Sequence[Case]) -> list[Baseline]:
        scores = bm25_scores([case.question for case in cases], cases[0].row["_search"].corpus.passages)
        outputs = [case.row["_search"].output(each) for case, each in zip(cases, scores, strict=True)]
        return [Baseline("bm25", "BM25 is the search by shared words that most search engines use", outputs)]

    def errors(self, cases: Sequence[Case], outputs: Sequence[str]) -> Errors:
        ranks = np.array([_ranks(output)[0] for output in outputs])
        bands = {"first": ranks == 1, "2 to 3": (ranks > 1) & (ranks <= 3), f"4 to {TOP}": (ranks > 3) & (ranks <= TOP)}
        table = [
            [name, f"{has.sum():,}", f"{has.mean():.1%}"] for name, has in (bands | {"lower": ranks > TOP}).items()
        ]
        mistakes = []
        for at in np.argsort(-ranks, kind="stable")[: min(SHOWN_MISTAKES, int((ranks > 1).sum()))]:
            found = _FOUND.fullmatch(outputs[at])
            lines = {"found": found[2] if found else "", f"wanted, at {ranks[at]:,}": cases[at].references[0][:_SHOWN]}
            mistakes.append(Mistake(cases[at].question[:_SHOWN], lines))
        note = f"Each query searched the {len(cases[0].row['_search'].corpus.passages):,} passages of the scored rows."
        return Errors("Where the right passage stands", [["rank", "queries", "share"], *table], note, mistakes)
