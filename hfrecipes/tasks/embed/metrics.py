"""Judges a model by searching all of the scored passages for each scored query."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.preprocessing import normalize

from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.generate.predictor import Prediction
from hfrecipes.metrics.stats import Measured
from hfrecipes.tasks.evaluator import SHOWN_MISTAKES, Baseline, BaselineInputs, Case, Errors, Evaluator, Predict

TOP = 10
_K1, _B = 1.2, 0.75  # Lucene's.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")


def ranks_of(scores: np.ndarray, right: Collection[int]) -> list[int]:
    """Counted from 1. A passage that ties with others stands in their middle."""
    wrong = np.delete(scores, list(right))
    above = (int((~(wrong <= scores[at])).sum() + (wrong == scores[at]).sum() // 2) for at in right)
    return [count + place for place, count in enumerate(sorted(above), 1)]


def ranking_metrics(ranks: Sequence[int]) -> dict[str, float]:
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


@dataclass(frozen=True)
class SearchResult:
    ranks: list[int]
    """Of the right passages, counted from 1."""
    first_passages: list[str]
    searched: int

    def __str__(self) -> str:
        return f"rank {', '.join(map(str, self.ranks))} of {self.searched}; first: {self.first_passages[0][:300]}"


def negatives_of(row: Row) -> list[str]:
    given = row.get("negatives") or []
    return [given] if isinstance(given, str) else [str(each) for each in given if each]


def _search(cases: Sequence[Case], score: Callable[[list[str]], Iterable[np.ndarray]]) -> list[SearchResult]:
    """Among the passages of all cases. `score` takes those, and gives their scores for one case after another."""
    passages = list(dict.fromkeys(text for case in cases for text in case.requirements))
    numbers = {passage: at for at, passage in enumerate(passages)}
    results = []
    for case, scores in zip(cases, score(passages), strict=True):
        ranks = ranks_of(scores, {numbers[passage] for passage in case.references})
        results.append(SearchResult(ranks, [passages[at] for at in np.argsort(-scores)[:3]], len(passages)))
    return results


def _unit_vectors(predictions: Sequence[Prediction]) -> np.ndarray:
    try:
        vectors = np.nan_to_num(np.array([json.loads(each.output or "[0]") for each in predictions], np.float32))
    except (ValueError, TypeError) as error:
        raise UserError("Embed's predict must give each text its vector, as a JSON list of numbers.") from error
    return normalize(vectors)


@dataclass(frozen=True, kw_only=True)
class RetrievalEvaluator(Evaluator[SearchResult]):
    wanted: Sequence[str] = ("ndcg_at_10", "mrr", "recall_at_10")

    def cases(self, rows: Iterable[Row]) -> list[Case]:
        """One for each query. Its references are all right, and it requires that they and its negatives be searched."""
        cases: dict[str, Case] = {}
        for row in rows:
            case = cases.setdefault(row["query"], Case(row | {"_side": "query"}, row["query"], []))
            case.references.append(row["passage"])
            case.requirements.extend([row["passage"], *negatives_of(row)])
        return list(cases.values())

    def answer(self, cases: Sequence[Case], predict: Predict) -> list[Prediction]:
        def cosines(passages: list[str]) -> Iterator[np.ndarray]:
            queries = _unit_vectors(predict([case.row for case in cases]))
            vectors = _unit_vectors(predict([{"query": passage, "_side": "passage"} for passage in passages]))
            return (vectors @ query for query in queries)

        return [Prediction(str(result), value=result) for result in _search(cases, cosines)]

    def measure(
        self, names: Sequence[str], cases: Sequence[Case], outputs: Sequence[SearchResult]
    ) -> Mapping[str, Measured]:
        metrics = [ranking_metrics(result.ranks) for result in outputs]
        return {name: [(each[name], 1) for each in metrics] for name in names}

    def default_primary(self, cases: Sequence[Case]) -> str:
        return self.wanted[0]

    def countable(self) -> list[str]:
        return list(self.wanted)

    def picks_checkpoint(self, examples: int) -> bool:
        return True

    def baselines(self, inputs: BaselineInputs, cases: Sequence[Case]) -> list[Baseline]:
        outputs = _search(cases, lambda passages: bm25_scores([case.question for case in cases], passages))
        return [Baseline("bm25", "BM25 is the search by shared words that most search engines use", outputs)]

    def errors(self, cases: Sequence[Case], outputs: Sequence[SearchResult]) -> Errors:
        ranks = np.array([result.ranks[0] for result in outputs])
        bands = {"first": ranks == 1, "2 to 3": (ranks > 1) & (ranks <= 3), f"4 to {TOP}": (ranks > 3) & (ranks <= TOP)}
        table = [
            [name, f"{has.sum():,}", f"{has.mean():.1%}"] for name, has in (bands | {"lower": ranks > TOP}).items()
        ]
        mistakes = np.argsort(-ranks, kind="stable")[: min(SHOWN_MISTAKES // 2, int((ranks > 1).sum()))].tolist()
        note = f"Each query searched the {outputs[0].searched:,} passages of the scored rows."
        return Errors("Where the right passage stands", [["rank", "queries", "share"], *table], note, mistakes)

    def compared(self, case: Case, output: SearchResult) -> dict[str, Any]:
        passages = [{"text": text, "is_right": text in case.references} for text in output.first_passages]
        return {"passages": passages, "rank": output.ranks[0]}
