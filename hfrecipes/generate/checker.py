"""A user's checker chooses among a writer's outputs, and flags an output that fails it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.generate.engine import Engine, batched
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.generate.predictor import Prediction, Predictor
from hfrecipes.recipe.spec import Metric, name_of

_TEMPERATURE = 0.8
_SEQUENCES_A_BATCH = 64


@dataclass(frozen=True)
class Checker:
    function: Callable[[str, Row], bool]
    samples: int = 1
    """How many more are drawn for an input whose output fails."""

    def fault(self, output: str, row: Row) -> str:
        """Empty if the output passes."""
        name = name_of(self.function)
        return "" if Metric(name, self.function).of_row(output, row)[0] else f"it fails {name}"

    def predict(
        self, predictor: Predictor, engine: Engine, rows: Sequence[Row], options: GenerationOptions
    ) -> list[list[Prediction]]:
        chooses = predictor.writes_text and not options.free
        if chooses:  # An output may be replaced, so it is not streamed.
            options = replace(options, streamers=())
        results = list(map(list, predictor.predict(engine, rows, options)))
        faults = [[self._fault(each, row) for each in samples] for row, samples in zip(rows, results, strict=True)]
        config = {name: value for name, value in options.config.items() if name not in ("do_sample", "num_beams")}
        temperature = options.temperature or _TEMPERATURE
        sampling = replace(options, samples=self.samples, temperature=temperature, beams=None, config=config)
        failed = [at for at in range(len(rows)) if chooses and any(faults[at])]
        for group in batched(failed, max(1, _SEQUENCES_A_BATCH // self.samples)):
            for at, drawn in zip(group, predictor.predict(engine, [rows[at] for at in group], sampling), strict=True):
                usable = ("ok", "unsure") if predictor.must_stop else ("ok", "unsure", "cut_off")
                passing = (each for each in drawn if each.status in usable and not self._fault(each, rows[at]))
                places = [place for place, fault in enumerate(faults[at]) if fault]
                for place, chosen in zip(places, passing, strict=False):
                    results[at][place], faults[at][place] = replace(chosen, free=results[at][place].free), ""
        return [list(map(Prediction.flagged, samples, own)) for samples, own in zip(results, faults, strict=True)]

    def _fault(self, prediction: Prediction, row: Row) -> str:
        try:
            return "" if prediction.status == "refused" else self.fault(prediction.output, row)
        except UserError as error:  # The other rows go on.
            return str(error)
