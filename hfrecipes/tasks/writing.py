"""Judges a model by the text that it writes."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from hfrecipes.metrics.text import TEXT_METRICS, Outputs, bleu_counts, plain_words
from hfrecipes.tasks.evaluator import OF_TOKENS, Case, Evaluator

OF_REFERENCES = ("bleu", "rouge_l", "set_f1", "exact_match")
"""The first of these that a recipe has gives the verdict."""
BLEU_WORDS = 4
"""BLEU counts runs of up to this many words, so it says nothing of shorter texts."""


@dataclass(frozen=True, kw_only=True)
class WritingEvaluator(Evaluator):
    names: tuple[str, ...] = OF_TOKENS

    def wanted_metrics(self, cases: Sequence[Case], outputs: Sequence[str], prefix: str = "") -> dict[str, float]:
        from hfrecipes.metrics.wrappers import compute_metrics  # Importing `evaluate` takes seconds.

        found = compute_metrics(self.wanted, self.outputs(cases, outputs))
        return {prefix + name: value for name, value in found.items()}

    def outputs(self, cases: Sequence[Case], texts: Sequence[str]) -> Outputs:
        return Outputs(list(texts), [case.references for case in cases], [case.requirements for case in cases])

    def default_primary(self, cases: Sequence[Case]) -> str | None:
        short = median(len(plain_words(case.references[0])) for case in cases) < BLEU_WORDS
        return next((name for name in OF_REFERENCES if name in self.wanted and not (short and name == "bleu")), None)

    def countable(self) -> list[str]:
        return list(OF_REFERENCES)

    def counts(self, name: str, cases: Sequence[Case], outputs: Sequence[str]) -> list[list[float]]:
        if name == "bleu":
            return bleu_counts(outputs, [case.references for case in cases])
        each = (self.outputs([case], [text]) for case, text in zip(cases, outputs, strict=True))
        return [[TEXT_METRICS[name](one) or 0.0, 1.0] for one in each]
