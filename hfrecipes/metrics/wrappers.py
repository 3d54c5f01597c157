"""The text metrics as `evaluate` metrics that need no network."""

import uuid
from collections.abc import Sequence

import evaluate
from datasets import Features, Value
from datasets import Sequence as ListOf

from hfrecipes.metrics.text import Output, text_metric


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
        rows = zip(predictions, references, requirements, strict=True)
        value = text_metric(self.metric, [Output(*row, self.exact) for row in rows])
        return {} if value is None else {self.metric: value}


def compute_metrics(names: Sequence[str], outputs: Sequence[Output]) -> dict[str, float]:
    texts, references, requirements, exact = zip(*outputs, strict=True)
    metrics = evaluate.combine([TextMetric(name, exact=any(exact)) for name in names])
    return dict(metrics.compute(predictions=texts, references=references, requirements=requirements))
