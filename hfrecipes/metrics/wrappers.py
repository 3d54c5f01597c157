"""The text metrics as `evaluate` metrics that need no network."""

import uuid
from collections.abc import Sequence

import evaluate
from datasets import Features, Value
from datasets import Sequence as ListOf

from hfrecipes.metrics.text import TEXT_METRICS, Outputs


class TextMetric(evaluate.Metric):
    """One of `TEXT_METRICS`, over `predictions`, `references` and `requirements`."""

    def __init__(self, metric: str, *, exact: bool = False) -> None:
        self.metric, self.exact = metric, exact
        # With the default id, two runs at once would share a lock file.
        super().__init__(config_name=metric, keep_in_memory=True, experiment_id=uuid.uuid4().hex)

    def _info(self) -> evaluate.MetricInfo:
        text = Value("string")
        features = Features({"predictions": text, "references": ListOf(text), "requirements": ListOf(text)})
        return evaluate.MetricInfo(description=self.metric, citation="", features=features)

    def _compute(
        self, predictions: Sequence[str], references: Sequence[list[str]], requirements: Sequence[list[str]]
    ) -> dict[str, float]:
        value = TEXT_METRICS[self.metric](Outputs(list(predictions), list(references), list(requirements), self.exact))
        return {} if value is None else {self.metric: value}


def compute_metrics(names: Sequence[str], outputs: Outputs) -> dict[str, float]:
    metrics = evaluate.combine([TextMetric(name, exact=outputs.exact) for name in names])
    return dict(
        metrics.compute(predictions=outputs.texts, references=outputs.references, requirements=outputs.requirements)
    )
