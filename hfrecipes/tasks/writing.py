"""Judges a model by the text that it writes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from hfrecipes.metrics.stats import Measured
from hfrecipes.metrics.terms import describe, title
from hfrecipes.metrics.text import Output, plain_words, text_counts
from hfrecipes.tasks.evaluator import OF_TOKENS, SHOWN_MISTAKES, Case, Errors, Evaluator

OF_REFERENCES = ("bleu", "rouge_l", "set_f1", "exact_match")
"""The first of these that a recipe has gives the verdict."""


@dataclass(frozen=True, kw_only=True)
class WritingEvaluator(Evaluator[str]):
    names: tuple[str, ...] = OF_TOKENS
    exact: bool = False
    """Whether keywords must appear as written."""

    def measure(self, names: Sequence[str], cases: Sequence[Case], outputs: Sequence[str]) -> Mapping[str, Measured]:
        """Those that can give the verdict need counts for each row, which the `evaluate` library does not give."""
        pairs = zip(outputs, cases, strict=True)
        rows = [Output(text, case.references, case.requirements, self.exact) for text, case in pairs]
        measured: dict[str, Measured] = {name: text_counts(name, rows) for name in names if name in OF_REFERENCES}
        if others := [name for name in names if name not in OF_REFERENCES]:
            from hfrecipes.metrics.wrappers import compute_metrics  # Importing `evaluate` takes seconds.

            measured |= compute_metrics(others, rows)
        return {name: measured[name] for name in names if name in measured}

    def default_primary(self, cases: Sequence[Case]) -> str | None:
        words = median(len(plain_words(case.references[0])) for case in cases)
        suited = [name for name in OF_REFERENCES if name in self.wanted and words >= describe(name).fewest_words]
        return suited[0] if suited else None

    def countable(self) -> list[str]:
        return list(OF_REFERENCES)

    def errors(self, cases: Sequence[Case], outputs: Sequence[str]) -> Errors | None:
        """By the first metric that tells rows apart. The BLEU of one text is mostly 0."""
        for name in filter(None, (self.default_primary(cases), "rouge_l")):
            counts = [] if describe(name).fewest_words else self.stats(name, cases, outputs).counts
            if shares := {at: right / whole for at, (right, whole) in enumerate(counts) if right < whole}:
                break
        lowest = sorted(shares, key=shares.__getitem__)[: SHOWN_MISTAKES // 2]
        return Errors("", [], f"The rows that score lowest on {title(name)}.", lowest)
