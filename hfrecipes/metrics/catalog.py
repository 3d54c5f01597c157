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


TextMetricFunction = Callable[[Outputs, bool], float | None]
"""Takes the outputs and whether keywords must appear as written. None where nothing was asked of them."""


def _of_forms(metric: Callable[..., float | None]) -> TextMetricFunction:
    return lambda outputs, _: metric(outputs.texts, [parse_form((asked or ["free"])[0]) for asked in outputs.demands])


TEXT_METRICS: dict[str, TextMetricFunction] = {
    "coverage": lambda outputs, exact: overlap.coverage(outputs.texts, outputs.demands, exact=exact),
    "all_covered": lambda outputs, exact: overlap.all_covered(outputs.texts, outputs.demands, exact=exact),
    "bleu": lambda outputs, _: overlap.bleu(outputs.texts, outputs.references),
    "rouge_l": lambda outputs, _: overlap.rouge_l(outputs.texts, outputs.references),
    "exact_match": lambda outputs, _: overlap.exact_match(outputs.texts, outputs.references),
    "set_f1": lambda outputs, _: overlap.set_f1(outputs.texts, outputs.references),
    "form_valid": _of_forms(verse.form_valid),
    "syllable_accuracy": _of_forms(verse.syllable_accuracy),
    "rhyme_accuracy": _of_forms(verse.rhyme_accuracy),
    "metre_accuracy": _of_forms(verse.metre_accuracy),
    "distinct_1": lambda outputs, _: verse.distinct_1(outputs.texts),
    "distinct_2": lambda outputs, _: verse.distinct_2(outputs.texts),
}
