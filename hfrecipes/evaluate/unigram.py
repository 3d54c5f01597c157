"""The trivial baseline of a model that predicts tokens: each token at its frequency in training."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence


def unigram_sums(
    training: Iterable[Sequence[int]], scored: Iterable[Sequence[int]], vocabulary: int
) -> dict[str, list[float]]:
    """Each scored example's summed `nll` and `accuracy`. Unseen tokens share a part by Witten and Bell's rule."""
    counts: Counter[int] = Counter()
    for tokens in training:
        counts.update(tokens)
    spare, commonest = len(counts) / vocabulary, counts.most_common(1)[0][0]
    total = counts.total() + len(counts)
    sums: dict[str, list[float]] = {"nll": [], "accuracy": []}
    for tokens in scored:
        sums["nll"].append(-sum(math.log((counts[token] + spare) / total) for token in tokens))
        sums["accuracy"].append(tokens.count(commonest))
    return sums
