"""A graph of each text's nearest neighbours, over which labels spread to the texts that have none."""

import numpy as np
import torch
from scipy import sparse
from torch.nn import functional

from hfrecipes.compute.batch import top_k
from hfrecipes.compute.linear import linear
from hfrecipes.tasks.vectors import Matrix

MOST_TEXTS = 20_000
"""Finding neighbours takes the square of this in time, and more texts add little."""
_NEIGHBOURS = 10
_ROWS_A_BLOCK = 400


class Graph:
    def __init__(self, vectors: Matrix) -> None:
        self.centre = vectors.mean(0)
        self.points = self.place(vectors)
        """Centred and of length 1, so that a product is a cosine."""
        points, size = torch.from_numpy(self.points), len(vectors)
        nearest = [top_k(linear(block, points, None), _NEIGHBOURS + 1) for block in points.split(_ROWS_A_BLOCK)]
        # The first of a text's nearest is itself.
        weights = torch.cat([values[:, 1:] for values, _ in nearest]).clamp(min=0).numpy() ** 3
        neighbours = torch.cat([numbers[:, 1:] for _, numbers in nearest]).numpy()
        owners = np.arange(size).repeat(neighbours.shape[1])
        links = sparse.csr_matrix((weights.ravel(), (owners, neighbours.ravel())), (size, size))
        links += links.T
        scale = sparse.diags((np.ravel(links.sum(1)) + 1e-9) ** -0.5)
        self.links: sparse.csr_matrix = (scale @ links @ scale).astype(np.float32)

    def place(self, vectors: Matrix) -> Matrix:
        return functional.normalize(torch.from_numpy(vectors - self.centre)).numpy()

    def spread(self, values: Matrix, share: float, steps: int) -> Matrix:
        """At each step a text takes `share` from its neighbours, and the rest from its own row (Zhou et al., 2004)."""
        own, spread = (1 - share) * values, values
        for _ in range(steps):
            spread = self.links @ spread
            spread *= share
            spread += own
        return spread
