"""Judges a model by searching all of the scored passages for each scored query."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from hfrecipes.data.spec import Row
from hfrecipes.metrics.ranking import TOP, bm25_scores, ranking_figures, ranks_of
from hfrecipes.tasks.evaluator import SHOWN_MISTAKES, Baseline, Case, Errors, Evaluator, Known, Mistake

_SHOWN = 300
"""Characters of a passage."""
_FOUND = re.compile(r"rank ([\d, ]+) of \d+; first: (.*)", re.DOTALL)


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

    def baselines(self, known: Known, cases: Sequence[Case]) -> list[Baseline]:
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
