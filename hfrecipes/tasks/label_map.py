"""Keeps one map between a classifier's outputs and the user's labels, in the model's config."""

import logging
import math
import re
from collections import Counter
from collections.abc import Mapping

from transformers import PreTrainedConfig

from hfrecipes.data.records import listing
from hfrecipes.errors import UserError
from hfrecipes.limits import MAX_LABELS

logger = logging.getLogger("hfrecipes")

MOST_CLASSES = 50
"""More different labels than this are suspect, if most of them occur only once."""


def as_number(label: str) -> float | None:
    try:
        return number if math.isfinite(number := float(label)) else None
    except ValueError:
        return None


def as_quantity(label: str) -> float | None:
    """The number in a label such as `$12.50` or `15%`."""
    number = as_number(_without_unit(label))
    return number / 100 if number is not None and label.endswith("%") else number


def _without_unit(label: str) -> str:
    return re.sub(" ?[%$€£¥] ?", "", label, count=1)


def label_key(label: str) -> str | float:
    """`1.0` is `1`, as a spreadsheet may write it, and `Positive` is `positive`."""
    number = as_number(label)
    return label.casefold().removesuffix(".") if number is None else number


def has_head(config: PreTrainedConfig) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def is_trained_here(config: PreTrainedConfig) -> bool:
    return hasattr(config, "usual_label") or is_multilabel(config)


def is_regression(config: PreTrainedConfig) -> bool:
    return bool(config.num_labels == 1)


def label_ids(config: PreTrainedConfig) -> dict[str | float, int]:
    """A published model whose labels are words also takes their positions, as GLUE's files give them."""
    ids = {label_key(name): int(index) for index, name in config.id2label.items()}
    if not is_trained_here(config) and all(isinstance(key, str) for key in ids):
        ids |= {float(index): index for index in range(config.num_labels)}
    return ids


def find_label(label: str, ids: Mapping[str | float, int]) -> int | None:
    return ids.get(label_key(label))


def means_regression(labels: Counter[str], task: str) -> bool:
    numbers = {label: as_number(_without_unit(label)) for label in labels}
    words = [label for label, number in numbers.items() if number is None]
    fractions = any(number % 1 for number in numbers.values() if number is not None)
    # A stray word among real numbers is a broken row, and must not turn every number into a class.
    mostly_numbers = sum(labels[word] for word in words) < labels.total() / 2
    return task == "regression" or (task == "auto" and fractions and mostly_numbers)


def fit_labels(config: PreTrainedConfig, labels: Counter[str], task: str) -> bool:
    """Set the config up for the training labels, and say whether that takes a new head."""
    if means_regression(labels, task):
        return _fit_regression(
            config, [(number, count) for label, count in labels.items() if (number := as_quantity(label)) is not None]
        )
    names = {label_key(label): label for label in reversed(list(labels))}
    if len(names) < 2:
        raise UserError(f"Every training row has the label {listing(labels)}. A classifier needs at least two labels.")
    if task == "auto" and len(names) > max(MOST_CLASSES, labels.total() / 2):
        raise UserError(
            f"The {labels.total():,} training rows have {len(names):,} different labels, such as {listing(labels, 3)}. "
            "Check data.columns.label, name them with --labels, or set objective.task to regression or classification."
        )
    if len(names) > MAX_LABELS:
        raise UserError(f"The rows have {len(names):,} different labels, and the limit is {MAX_LABELS:,}. Merge some.")
    ids = label_ids(config)
    keep = has_head(config) and not is_multilabel(config) and not is_regression(config)
    own_names = {label_key(name) for name in config.id2label.values()}
    if keep and names.keys() <= own_names:
        if len(names) < config.num_labels:
            logger.info(f"The rows have {len(names)} of the model's {config.num_labels} labels. Its head is kept.")
    elif keep := keep and names.keys() <= ids.keys() and len({ids[key] for key in names}) == config.num_labels:
        if all(isinstance(key, float) for key in names):  # Positions stay labels once the config is ours.
            name_labels(config, [names[key] for key in sorted(names, key=lambda key: ids[key])])
    else:
        name_labels(config, [names[key] for key in sorted(names, key=lambda key: (isinstance(key, str), key))])
    ids = label_ids(config)
    counts: Counter[int] = Counter()
    for label, count in labels.items():
        counts[ids[label_key(label)]] += count
    config.problem_type, config.usual_label = "single_label_classification", counts.most_common(1)[0][0]
    return not keep


def is_multilabel(config: PreTrainedConfig) -> bool:
    return bool(config.problem_type == "multi_label_classification")


def fit_multilabel(config: PreTrainedConfig, labels: Counter[str]) -> bool:
    """As `fit_labels`, where a row may have any number of them."""
    names = {label_key(label): label for label in reversed(list(labels))}
    if not 2 <= len(names) <= MAX_LABELS:
        raise UserError(
            f"The rows have lists of {len(names):,} different labels, and it takes 2 to {MAX_LABELS:,}. "
            "For one label, give the rows without it another, such as none."
        )
    keep = has_head(config) and is_multilabel(config) and names.keys() <= set(map(label_key, config.id2label.values()))
    if not keep:
        name_labels(config, [names[key] for key in sorted(names, key=lambda key: (isinstance(key, str), key))])
    vars(config).pop("usual_label", None)
    config.problem_type = "multi_label_classification"
    return not keep


def _fit_regression(config: PreTrainedConfig, counts: list[tuple[float, int]]) -> bool:
    if not counts:
        raise UserError("objective.task=regression needs labels that are numbers, and these are words.")
    keep = has_head(config) and is_regression(config)
    name_labels(config, ["score"])
    config.problem_type = "regression"
    config.usual_label = sum(number * count for number, count in counts) / sum(count for _, count in counts)
    logger.info("The labels are real numbers, so this is regression. objective.task=classification overrules that.")
    return not keep


def name_labels(config: PreTrainedConfig, names: list[str]) -> None:
    config.id2label, config.label2id = dict(enumerate(names)), {name: index for index, name in enumerate(names)}
