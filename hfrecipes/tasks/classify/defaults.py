"""Chooses a classifier's starting point from its training rows."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median

from transformers import AutoModelForSequenceClassification

from hfrecipes.data.spec import Row
from hfrecipes.modeling.fetching import optional_file
from hfrecipes.modeling.loading import last_layer, skeleton
from hfrecipes.modeling.pooling import MOST_TONES
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.recipe.settings import Settings
from hfrecipes.tasks import label_map
from hfrecipes.tasks.classify.inputs import labels_of
from hfrecipes.tasks.objective import Suggestion, is_english

# A sentence encoder knows subjects well and tone poorly. Many labels are mostly subjects, and two or three mostly tone.
FEW_ROWS_A_SUBJECT = 200
FEW_ROWS_A_TONE = 50
FEW_ROWS_OF_NUMBERS = 300
LONG_CHARACTERS = 2500
"""About 512 tokens of English."""
_TEXTS_READ = 2000

_FITTED: Settings = {"objective.pooling": "mean", "objective.head": "fitted"}
_FEW_ROWS: Settings = {"learning_rate": 1e-4, "num_train_epochs": 5}
_WIDEST_AT_THAT_RATE = 384


@dataclass(frozen=True)
class Survey:
    """What the training rows are like."""

    labels: frozenset[str]
    pairs: bool
    english: bool
    few: str | None
    """In words, where single texts are too few to train a new head from a random start."""
    long: bool
    """Whether most are read in pieces, among which a random head cannot tell those that matter."""

    @classmethod
    def of(cls, rows: Iterable[Row], task: str) -> "Survey":
        labels: Counter[str] = Counter()
        first: list[Row] = []
        pairs, lengths = False, []
        for number, row in enumerate(rows):
            labels.update(labels_of(row))
            pairs |= bool(row.get("text_pair"))
            if number < _TEXTS_READ:
                first.append({"text": str(row.get("text"))[:500]})
                lengths.append(len(str(row.get("text"))))
        english = is_english(first)
        total = labels.total()
        if not labels or label_map.means_regression(labels, task):
            few = f"are only {total:,}" if total < FEW_ROWS_OF_NUMBERS else None
        else:
            enough = (FEW_ROWS_A_SUBJECT if len(labels) > MOST_TONES else FEW_ROWS_A_TONE) * len(labels)
            few = f"are about {math.ceil(total / len(labels)):,} to a label" if total < enough else None
        long = not pairs and median(lengths or [0]) > LONG_CHARACTERS
        return cls(frozenset(labels), pairs, english, None if pairs else few, long)


def suggest_model(rows: Survey, sentences: str, multilingual: str | None, pairs: str | None) -> Suggestion | None:
    if multilingual and not rows.english:
        settings = {"model.name": multilingual} | ({} if rows.pairs else _FITTED) | (_FEW_ROWS if rows.few else {})
        return Suggestion(settings, " and ".join(filter(None, ["The rows are not English sentences", rows.few])))
    if pairs and rows.pairs:
        return Suggestion({"model.name": pairs}, "The rows are pairs")
    if rows.few:
        return Suggestion({"model.name": sentences} | _FITTED | _FEW_ROWS, f"The rows {rows.few}")
    return Suggestion({"objective.head": "fitted"}, "The texts are long") if rows.long else None


def suggest_head(rows: Survey, spec: ModelSpec) -> Suggestion | None:
    """For a model that the user named: an earlier run, or a BERT sentence encoder, starts as the recipe's own would."""
    config = spec.config
    schedule = _FEW_ROWS if rows.few and config.get_text_config().hidden_size <= _WIDEST_AT_THAT_RATE else {}
    if label_map.is_trained_here(config):
        known = label_map.label_ids(config)
        if label_map.is_regression(config) or all(label_map.label_key(label) in known for label in rows.labels):
            return None
        if last_layer(skeleton(AutoModelForSequenceClassification, spec)).bias is None:
            return None
        # It pools as it learned to. Only its last layer is new.
        return Suggestion({"objective.head": "fitted"} | schedule, "The rows have labels that the model lacks")
    if not (rows.few or rows.long) or config.model_type != "bert" or config.is_decoder or label_map.has_head(config):
        return None
    if not optional_file(spec.location, "modules.json", spec.revision):  # What sentence-transformers saves.
        return None
    return Suggestion(_FITTED | schedule, f"The model is a sentence encoder and the rows {rows.few or 'are long'}")
