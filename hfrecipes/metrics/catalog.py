"""The metrics that a `TextToText` recipe can name."""

from collections.abc import Callable
from dataclasses import dataclass

from hfrecipes.language.forms import parse_form
from hfrecipes.metrics import overlap, verse


@dataclass(frozen=True)
class Outputs:
    texts: list[str]
    references: list[list[str]]
    demands: list[list[str]]
    """What each text had to satisfy: its keywords, or its form alone."""
    exact: bool = False
    """Whether keywords must appear as written."""


TextMetricFunction = Callable[[Outputs], float | None]
"""It gives None where nothing was asked of the outputs."""


def _of_forms(metric: Callable[..., float | None]) -> TextMetricFunction:
    return lambda outputs: metric(outputs.texts, [parse_form((asked or ["free"])[0]) for asked in outputs.demands])


TEXT_METRICS: dict[str, TextMetricFunction] = {
    "coverage": lambda outputs: overlap.coverage(outputs.texts, outputs.demands, exact=outputs.exact),
    "all_covered": lambda outputs: overlap.all_covered(outputs.texts, outputs.demands, exact=outputs.exact),
    "bleu": lambda outputs: overlap.bleu(outputs.texts, outputs.references),
    "rouge_l": lambda outputs: overlap.rouge_l(outputs.texts, outputs.references),
    "exact_match": lambda outputs: overlap.exact_match(outputs.texts, outputs.references),
    "set_f1": lambda outputs: overlap.set_f1(outputs.texts, outputs.references),
    "form_valid": _of_forms(verse.form_valid),
    "syllable_accuracy": _of_forms(verse.syllable_accuracy),
    "rhyme_accuracy": _of_forms(verse.rhyme_accuracy),
    "metre_accuracy": _of_forms(verse.metre_accuracy),
    "distinct_1": lambda outputs: verse.distinct_1(outputs.texts),
    "distinct_2": lambda outputs: verse.distinct_2(outputs.texts),
}
