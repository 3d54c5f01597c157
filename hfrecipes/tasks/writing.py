"""Judges a model by the text that it writes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from hfrecipes.metrics.stats import Measured
from hfrecipes.metrics.text import Outputs, plain_words, row_counts
from hfrecipes.tasks.evaluator import OF_TOKENS, Case, Evaluator

OF_REFERENCES = ("bleu", "rouge_l", "set_f1", "exact_match")
"""The first of these that a recipe has gives the verdict."""
BLEU_WORDS = 4
"""BLEU counts runs of up to this many words, so it says nothing of shorter texts."""


@dataclass(frozen=True, kw_only=True)
class WritingEvaluator(Evaluator[str]):
    names: tuple[str, ...] = OF_TOKENS
    exact: bool = False
    """Whether keywords must appear as written."""

    def measure(self, names: Sequence[str], cases: Sequence[Case], outputs: Sequence[str]) -> Mapping[str, Measured]:
        """Those that can give the verdict need counts for each row, which the `evaluate` library does not give."""
        references, requirements = [case.references for case in cases], [case.requirements for case in cases]
        measured: dict[str, Measured] = {
            name: row_counts(name, outputs, references) for name in names if name in OF_REFERENCES
        }
        if others := [name for name in names if name not in OF_REFERENCES]:
            from hfrecipes.metrics.wrappers import compute_metrics  # Importing `evaluate` takes seconds.

            measured |= compute_metrics(others, Outputs(list(outputs), references, requirements, self.exact))
        return {name: measured[name] for name in names if name in measured}

    def default_primary(self, cases: Sequence[Case]) -> str | None:
        short = median(len(plain_words(case.references[0])) for case in cases) < BLEU_WORDS
        return next((name for name in OF_REFERENCES if name in self.wanted and not (short and name == "bleu")), None)

    def countable(self) -> list[str]:
        return list(OF_REFERENCES)
