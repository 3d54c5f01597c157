"""Chooses a classifier's starting point from its training rows."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median

from hfrecipes.data.records import counted
from hfrecipes.data.spec import Row
from hfrecipes.modeling.fetching import optional_file
from hfrecipes.modeling.pooling import MOST_TONES, takes_mean_pooling
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.recipe.settings import Settings
from hfrecipes.tasks import label_map
from hfrecipes.tasks.classify.classifier import is_declared, labels_of
from hfrecipes.tasks.objective import Suggestion, is_english

FEW_ROWS_A_LABEL = 200
FEW_LABELS = 10
"""So few are often a tone, which only some sentence encoders know. Many are subjects."""
FEW_ROWS_OF_NUMBERS = 300
FEW_FOR_RANDOM_HEAD = 1000
FEWEST_TO_HOLD_OUT = 300
FEWEST_TO_TUNE, FEWEST_A_LABEL_TO_TUNE = 50, 5
FEWEST_A_LABEL_WHILE_LABELLING = 10
"""With fewer, the unlabelled rows give a frozen model more than tuning would."""
MOST_BYTES_IN_FOLDS = 60_000
"""About five minutes of tuning on two cores. In any script, a token has a few bytes."""
MISTAKES_AMONG_MANY, MISTAKES_AMONG_FEW = 1 / 3, 1 / 10
MOST_UNTUNED = 2000
ROWS_A_LABEL_ON_TRIAL = 30
FEWEST_TO_SPLIT = 10
LONG_CHARACTERS = 2500
"""About 512 tokens of English."""
_TEXTS_READ = 2000

_FITTED_HEAD: Settings = {"objective.head": "fitted"}
_FITTED: Settings = {"objective.pooling": "mean"} | _FITTED_HEAD
_RATE: Settings = {"learning_rate": 1e-4}
_FEW_ROWS: Settings = _RATE | {"num_train_epochs": 5}
_IN_FOLDS: Settings = {"objective.cross_validate": True, "freeze": 0, "dropout": False}
_WIDEST_AT_THAT_RATE = 384


@dataclass(frozen=True)
class Survey:
    """What the training rows are like."""

    labels: frozenset[str]
    labelled: int
    unlabelled: int
    are_numbers: bool
    has_new_label: bool
    """Whether a declared label has no row, so that only a head that is fitted on its name can give it."""
    pairs: bool
    english: bool
    few: str | None
    """In words, where single texts are too few to train a new head from a random start."""
    long: bool
    """Whether most are read in pieces, among which a random head cannot tell those that matter."""
    size: int
    """The bytes of the labelled texts."""

    @classmethod
    def of(cls, rows: Iterable[Row], task: str) -> "Survey":
        labels: Counter[str] = Counter()
        first: list[Row] = []
        pairs, lengths, declared = False, [], set[str]()
        labelled = unlabelled = size = 0
        for number, row in enumerate(rows):
            if is_declared(row):
                declared.add(row["label"])
                continue
            if row.get("label") is None:
                unlabelled += 1
            else:
                labelled += 1
                size += len(str(row.get("text")).encode(errors="replace"))
                labels.update(labels_of(row))
            pairs |= bool(row.get("text_pair"))
            if number < _TEXTS_READ:
                first.append({"text": str(row.get("text"))[:500]})
                lengths.append(len(str(row.get("text"))))
        english = is_english(first)
        total, names = labels.total(), frozenset({*labels, *declared})
        are_numbers = not declared and label_map.means_regression(labels, task)
        if not labels or are_numbers:
            few = f"are only {total:,}" if total < FEW_ROWS_OF_NUMBERS else None
        else:
            enough = FEW_ROWS_A_LABEL * len(names)
            few = f"are about {math.ceil(total / len(names)):,} to a label" if total < enough else None
        long = not pairs and median(lengths or [0]) > LONG_CHARACTERS
        is_new = len(names) > len(labels)
        few = None if pairs else few
        return cls(names, labelled, unlabelled, are_numbers, is_new, pairs, english, few, long, size)

    def keeps_head(self, spec: ModelSpec) -> bool:
        if not label_map.has_head(spec.config):
            return False
        known = label_map.label_ids(spec.config)
        return label_map.is_regression(spec.config) or all(label_map.label_key(each) in known for each in self.labels)

    @property
    def may_be_tone(self) -> bool:
        """An encoder that knows tone also finds more in small talk, which misleads it about a long text's subject."""
        return self.are_numbers or len(self.labels) <= (MOST_TONES if self.long else FEW_LABELS)

    @property
    def fitted_head(self) -> Suggestion | None:
        """Where a run from a random head can end far below the frozen model."""
        if self.few:
            return Suggestion(_FITTED_HEAD, f"The rows {self.few}")
        if self.labelled < FEW_FOR_RANDOM_HEAD and (self.pairs or not self.are_numbers):
            return Suggestion(_FITTED_HEAD, f"The rows are only {self.labelled:,}")
        if self.long or self.has_new_label:
            return Suggestion(_FITTED_HEAD, "The texts are long" if self.long else "A label has no row")
        return None


def untuned_defaults(
    rows: Survey, named: ModelSpec | None, sentences: str | None, multilingual: str | None, *, is_set: bool
) -> Suggestion | None:
    """Where rows are too few to tune on. With more it is on trial: the encoder may tell the labels apart already."""
    is_labelling = rows.unlabelled >= rows.labelled
    is_encoder = _is_sentence_encoder(named) if named else bool(sentences)
    most = FEWEST_TO_HOLD_OUT
    if rows.few and is_labelling:
        most = MOST_UNTUNED
    elif rows.few and not rows.long:
        most = min(MOST_UNTUNED, max(most, ROWS_A_LABEL_ON_TRIAL * len(rows.labels)))
    suits = is_encoder and rows.labelled < most and not (rows.pairs or rows.are_numbers)
    if not (is_set or suits or (is_labelling and rows.labelled < FEWEST_TO_SPLIT)):
        return None
    settings: Settings = {"objective.tune": False}
    if is_encoder and not rows.pairs:
        settings["objective.pooling"] = "mean"
        if not named:
            settings["model.name"] = multilingual if multilingual and not rows.english else sentences
    count = f"The rows have {counted(rows.labelled, 'label')}" if rows.labelled else "No row has a label"
    in_folds = Suggestion(_IN_FOLDS, count) if rows.labelled < FEWEST_TO_HOLD_OUT else None
    is_early = is_labelling and rows.labelled < FEWEST_A_LABEL_WHILE_LABELLING * len(rows.labels)
    if is_set or is_early or not suits or (in_folds and not _is_worth_folds(rows, named)):
        return Suggestion(settings, count)
    mistakes = MISTAKES_AMONG_FEW if len(rows.labels) <= FEW_LABELS else MISTAKES_AMONG_MANY
    return Suggestion(settings, "The frozen encoder already tells the labels apart well", mistakes, in_folds)


def _is_worth_folds(rows: Survey, named: ModelSpec | None) -> bool:
    is_small = not named or named.config.hidden_size <= _WIDEST_AT_THAT_RATE
    is_enough = rows.labelled >= max(FEWEST_TO_TUNE, FEWEST_A_LABEL_TO_TUNE * len(rows.labels))
    return is_small and is_enough and rows.size <= MOST_BYTES_IN_FOLDS


def model_defaults(
    rows: Survey, sentences: str, multilingual: str | None, pairs: str | None, tones: str | None
) -> Suggestion | None:
    head = _FITTED_HEAD if rows.fitted_head else {}
    if multilingual and not rows.english:
        settings = {"model.name": multilingual} | (head if rows.pairs else _FITTED) | (_FEW_ROWS if rows.few else {})
        return Suggestion(settings, " and ".join(filter(None, ["The rows are not English sentences", rows.few])))
    if pairs and rows.pairs:
        return Suggestion({"model.name": pairs} | head, "The rows are pairs")
    if rows.few:
        return Suggestion({"model.name": tones or sentences} | _FITTED | _FEW_ROWS, f"The rows {rows.few}")
    if tones and not (rows.pairs or rows.are_numbers):
        return Suggestion({"model.name": tones} | _FITTED | _RATE, "The labels may be a tone")
    return rows.fitted_head


def head_defaults(rows: Survey, spec: ModelSpec, *, is_student: bool) -> Suggestion | None:
    """For a model that the user named. An earlier run or a BERT sentence encoder starts as the recipe's own would."""
    config = spec.config
    if rows.keeps_head(spec):
        return None
    schedule = _FEW_ROWS if rows.few and config.get_text_config().hidden_size <= _WIDEST_AT_THAT_RATE else {}
    if label_map.is_trained_here(config):
        # It pools as it learned to. Only its last layer is new.
        return Suggestion(_FITTED_HEAD | schedule, "The rows have labels that the model lacks")
    if (rows.few or rows.long) and _is_sentence_encoder(spec):
        return Suggestion(_FITTED | schedule, f"The model is a sentence encoder and the rows {rows.few or 'are long'}")
    # An earlier head has trained the first token. A student gets rows enough to, and should stay as quick as it is.
    if rows.few and takes_mean_pooling(config) and not (label_map.has_head(config) or is_student):
        return Suggestion(_FITTED, f"The rows {rows.few}")
    return rows.fitted_head


def _is_sentence_encoder(spec: ModelSpec) -> bool:
    """A BERT that sentence-transformers saved."""
    if spec.config.model_type != "bert" or spec.config.is_decoder or label_map.has_head(spec.config):
        return False
    return bool(optional_file(spec.location, "modules.json", spec.revision))
