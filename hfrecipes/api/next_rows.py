"""Chooses the rows that are most worth labelling, and finds groups of rows that fit no label."""

import warnings

import numpy as np
from sklearn.cluster import KMeans
from sklearn.preprocessing import normalize

from hfrecipes.evaluate.logits import Mask, Numbers
from hfrecipes.stages.graph import Graph
from hfrecipes.tasks.vectors import Matrix

MOST_GROUPS = 5
_SMALLEST_GROUP = 5
_CANDIDATES_A_ROW = 5


class Pool:
    """Distinct texts, with and without a label, in a random order."""

    def __init__(self, vectors: Matrix, is_labelled: Mask, labels: int, seed: int) -> None:
        self.graph, self.is_labelled, self.labels, self.seed = Graph(vectors), is_labelled, labels, seed
        # Mixed with their neighbours', the vectors form clusters that follow the labels better.
        self.smoothed = normalize(self.graph.spread(self.graph.points, share=0.7, steps=4))

    def _clusters(self, numbers: Numbers, count: int) -> list[Numbers]:
        """Each has its most typical text first."""
        with warnings.catch_warnings(action="ignore"):  # That there are fewer distinct vectors than clusters.
            fitted = KMeans(count, n_init=1, max_iter=15, random_state=self.seed % 2**32).fit(self.smoothed[numbers])
        clusters = []
        for cluster in np.unique(fitted.labels_):
            members = numbers[fitted.labels_ == cluster]
            clusters.append(members[np.argsort(-self.graph.points[members] @ fitted.cluster_centers_[cluster])])
        return clusters

    def to_label(self, is_open: Mask, margins: np.ndarray, count: int) -> list[int]:
        """The centres of the doubtful texts: at first of half of all, and of ever fewer as the labels grow."""
        numbers = np.flatnonzero(is_open)
        share = self.labels / (2 * self.labels + self.is_labelled.sum())
        doubtful = numbers[np.argsort(margins[numbers], kind="stable")]
        doubtful = doubtful[: max(_CANDIDATES_A_ROW * count, round(share * len(numbers)))]
        if not 0 < count < len(doubtful):
            return list(doubtful[:count].tolist())
        clusters = sorted(self._clusters(doubtful, count), key=len, reverse=True)
        return [int(members[0]) for members in clusters]

    def groups_without_label(self, names: Matrix, is_skipped: Mask) -> list[Numbers]:
        """Clusters to which no name or labelled row lays claim. Those with rows that the user skipped come first."""
        points, links = self.graph.points, self.graph.links
        count = min(max(12, 3 * self.labels // 2), len(points) // _SMALLEST_GROUP)
        if count < 2:
            return []
        clusters = self._clusters(np.arange(len(points)), count)
        centres = normalize([points[members].mean(0) for members in clusters])
        likeness = centres @ self.graph.place(names).T
        named, ranked = likeness.argmax(0), []
        for number, members in enumerate(clusters):
            skipped, labelled = int(is_skipped[members].sum()), int(self.is_labelled[members].sum())
            is_claimed = skipped <= labelled and (labelled or number in named)
            unlabelled = members[~self.is_labelled[members]]
            if not is_claimed and len(unlabelled) >= _SMALLEST_GROUP:
                apart = links[members][:, members].sum() / (links[members].sum() or 1)
                unnamed = 1 - likeness[number].max(initial=0)
                ranked.append((skipped - labelled, apart * unnamed * len(members), unlabelled))
        ranked.sort(key=lambda each: each[:2], reverse=True)
        return [members for *_, members in ranked[:MOST_GROUPS]]
