"""What a classifier can learn from beside its labelled rows: the labels' names, and texts that have no label."""

import logging

import regex

from hfrecipes.data.declared import declared_labels
from hfrecipes.data.table import Table
from hfrecipes.recipe.spec import Recipe
from hfrecipes.tasks import label_map
from hfrecipes.tasks.base import Task
from hfrecipes.tasks.dataset import preview_rows
from hfrecipes.tasks.encoding import Example

logger = logging.getLogger("hfrecipes")

_WORD = regex.compile(r"\p{L}{3}|[\p{Han}\p{Hangul}\p{Hiragana}\p{Katakana}]")
_CODE = regex.compile(r"\p{Latin}+ ?\d+|(?i:yes|true|false|other)")
_BETWEEN_WORDS = regex.compile(r"[\s_./:-]+|(?<=\p{Ll})(?=\p{Lu})")


def as_words(name: str) -> str:
    """`card_arrival` and `CardArrival` in words. Nothing for a code such as `7`, `LABEL_3` or `yes`."""
    words = _BETWEEN_WORDS.sub(" ", name).strip()
    return words if _WORD.search(words) and not _CODE.fullmatch(words) else ""


def round_number(cell: object) -> int:
    """A whole number of `audit`'s, which a spreadsheet program may have saved as 3.0. An empty cell is 0."""
    return int(label_map.as_number(str(cell)) or 0)


def name_examples(recipe: Recipe, task: Task) -> list[Example]:
    """One for each label's name and each description. Those say nothing of a number, or of how two texts relate."""
    config = task.spec.config
    if label_map.is_regression(config) or getattr(config, "takes_pairs", False):
        return []
    descriptions = {label_map.label_key(label.name): label.description for label in declared_labels(recipe.data)}
    examples: list[Example] = []
    for name in config.id2label.values():
        for text in filter(None, [as_words(name), descriptions.get(label_map.label_key(name))]):
            examples += task.encode({"text": text, "label": name}, scoring=False).examples
    return examples


def input_examples(table: Table, recipe: Recipe, task: Task, seed: int) -> dict[int, Example]:
    """By the number of each unlabelled row that the model can read. Their labels only stand in."""
    examples, unread = {}, []
    for number, row in enumerate(preview_rows(table, recipe, seed)):
        encoded = task.encode(row | {"label": task.spec.config.id2label[0]}, scoring=True)
        if encoded.examples:
            examples[number] = encoded.examples[0]
        else:
            unread.append(f"{row['_place']}: {encoded.dropped}")
    if unread:
        logger.warning(f"{len(unread):,} of the unlabelled rows cannot be read. First: {unread[0]}.")
    return examples
