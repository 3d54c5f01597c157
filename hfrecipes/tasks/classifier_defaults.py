"""Chooses a classifier's starting point from its training rows."""

import math
import re
from collections import Counter
from collections.abc import Iterable

from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from hfrecipes.data.spec import Row
from hfrecipes.recipe.values import Settings
from hfrecipes.tasks import label_map
from hfrecipes.tasks.objective import Suggestion

# A sentence encoder knows subjects well and tone poorly. Many labels are mostly subjects, and two or three mostly tone.
FEW_ROWS_A_SUBJECT = 200
FEW_ROWS_A_TONE = 50
MOST_TONES = 3
FEWEST_STOP_WORDS = 0.12
"""English sentences are about half made of them, and other languages have next to none."""
_TEXTS_READ = 2000


def suggest_start(rows: Iterable[Row], task: str, english: str, multilingual: str | None) -> Suggestion | None:
    labels: Counter[str] = Counter()
    words: list[str] = []
    pairs = False
    for number, row in enumerate(rows):
        labels[str(row.get("label"))] += 1
        pairs |= bool(row.get("text_pair"))
        if number < _TEXTS_READ:
            words += re.findall(r"[^\W\d_]+", str(row.get("text"))[:500].lower())
    is_foreign = multilingual and sum(word in ENGLISH_STOP_WORDS for word in words) < FEWEST_STOP_WORDS * len(words)
    has_classes = not pairs and not label_map.means_regression(labels, task)
    settings: Settings = {"model.name": multilingual if is_foreign else english}
    reasons = ["are not English sentences"] if is_foreign else []
    few = FEW_ROWS_A_SUBJECT if len(labels) > MOST_TONES else FEW_ROWS_A_TONE
    are_few = labels.total() < few * len(labels)
    if has_classes and (is_foreign or are_few):
        settings |= {"objective.pooling": "mean", "objective.head": "fitted"}
    if has_classes and are_few:
        reasons.append(f"are about {math.ceil(labels.total() / len(labels)):,} to a label")
        settings |= {"learning_rate": 1e-4, "num_train_epochs": 5}
    return Suggestion(settings, f"The rows {' and '.join(reasons)}") if reasons else None
