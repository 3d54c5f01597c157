"""Where the right passages stand in a ranking, and the ranking by words that a search must beat."""

import math
import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer

TOP = 10
_K1, _B = 1.2, 0.75  # Lucene's.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")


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
