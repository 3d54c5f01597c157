"""Cross-fitting: what is chosen on scored rows is applied to each of them as the others would have chosen it."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

FOLDS = 10


def folds(groups: Sequence[str] | Sequence[int], count: int = FOLDS) -> Iterator[NDArray[np.bool_]]:
    """A mask of each fold's rows. Rows of one group are in one fold."""
    fold = np.unique(groups, return_inverse=True)[1] % count
    return (fold == number for number in np.unique(fold))
