"""Describe a row of facts, and keep to them."""

import itertools
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from hfrecipes.data.records import listing
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.language.fact_learning import learn_wording
from hfrecipes.language.facts import Wording
from hfrecipes.modeling.private import TRAINING_VALUES
from hfrecipes.modeling.prompts import Prompter, Shot
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.tasks.describing import Describer, facts_of, source_for
from hfrecipes.tasks.encoder import Encoder, text_field
from hfrecipes.tasks.evaluator import Case
from hfrecipes.tasks.example import Encoded, Example, Flaw
from hfrecipes.tasks.task import Task
from hfrecipes.tasks.text_to_text import TextToText
from hfrecipes.tasks.writing import OF_REFERENCES, WritingEvaluator

logger = logging.getLogger("hfrecipes")

LEARNED_ROWS = 20_000
_LONGEST_READ = 5_000
"""Characters of a text."""
_OF_FACTS = ("faithful", "facts_missing", "facts_invented")
_HOW = {
    "quoted": "Quoted, and so guaranteed",
    "worded": "Put in other words, and read back",
    "unchecked": "Put in other words that cannot be read back, and so not checked",
    "unsaid": "Never mentioned in the texts, and so left out",
}


@dataclass(frozen=True, kw_only=True)
class TableToText(TextToText):
    """Reads the fields `facts`, a dict of texts, and `text`."""

    candidates: int = 6
    """How many texts are compared for a row whose first is not faithful."""

    known_metrics = (*_OF_FACTS, *OF_REFERENCES)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.constraint or not 1 <= self.candidates <= 100:
            raise UserError("TableToText takes no constraint, and objective.candidates from 1 to 100.")

    def corpus_text(self, row: Row) -> str:
        return text_field(row, "text")

    def remember(self, spec: ModelSpec, rows: Iterable[Row]) -> ModelSpec:
        pairs = [(facts_of(row), self.corpus_text(row)[:_LONGEST_READ]) for row in itertools.islice(rows, LEARNED_ROWS)]
        wording = learn_wording(pairs)
        if all(column.how == "unsaid" for column in wording.columns):
            names = listing(column.name for column in wording.columns)
            raise UserError(
                f"The texts mention none of the columns {names}. Check data.columns.text, or use text2text."
            )
        spec.config.wording = json.dumps(wording.as_json(), ensure_ascii=False)
        return spec

    def build_task(self, spec: ModelSpec) -> Task:
        if not hasattr(spec.config, "wording"):
            raise UserError(f"{spec.name} has not learned a table's columns. Train it with `hfrecipes run table2text`.")
        wording, task = Wording.from_json(json.loads(spec.config.wording)), super().build_task(spec)
        if not wording.has_values:
            logger.warning(
                f"{spec.name} came without its run's {TRAINING_VALUES}. Quoted values are guaranteed, but facts in "
                "other words and other rows' names are not checked. For those, use the run's folder."
            )
        method = {**task.evaluator.method, "constrained": self.constrained, "baseline": None}
        return replace(
            task,
            encoder=_FactEncoder(spec, task.encoder.window, task.encoder, wording),
            predictor=Describer(self, self.candidates, Prompter(spec, self.chat_template), wording, task.predictor),
            evaluator=_FactEvaluator(
                wanted=self.metric_names, method=method, wording=wording, has_free=self.constrained
            ),
        )


@dataclass(frozen=True)
class _FactEncoder(Encoder):
    pairs: Encoder
    wording: Wording

    cuts_rows = True

    def encode(self, row: Row, *, scoring: bool) -> Encoded[Example]:
        """A text trains on just the facts that it states, so that it teaches neither to invent nor to skip."""
        text, facts, left_out = text_field(row, "text"), self.wording.to_say(facts_of(row)), list[str]()
        if not scoring:
            check = self.wording.check(text[:_LONGEST_READ], facts_of(row))
            if check.invented or check.numbers:
                return Encoded([], dropped="the text states a fact that its row does not have")
            left_out = check.missing
        if not (stated := {name: value for name, value in facts.items() if name not in left_out}):
            return Encoded([], dropped="the text states none of its row's facts")
        encoded = self.pairs.encode({"source": source_for(stated), "target": text}, scoring=scoring)
        flaw = Flaw("the text leaves a fact out, and is trained without that one", ", ".join(left_out))
        return replace(encoded, flaw=flaw) if left_out and not encoded.flaw else encoded

    def review(self, rows: Iterable[Row]) -> str:
        names = {said: [each.name for each in self.wording.columns if each.how == how] for how, said in _HOW.items()}
        return " ".join(f"{said}: {listing(each, 50)}." for said, each in names.items() if each)


@dataclass(frozen=True, kw_only=True)
class _FactEvaluator(WritingEvaluator):
    wording: Wording

    def cases(self, rows: Iterable[Row]) -> list[Case]:
        """One for each set of facts, whose texts are all its references."""
        cases: dict[str, Case] = {}
        for row in rows:
            asked, text = next(self.shots(row))
            cases.setdefault(asked, Case(row, asked, [], [])).references.append(text)
        return list(cases.values())

    def shots(self, row: Row) -> Iterator[Shot]:
        yield Shot(source_for(self.wording.to_say(facts_of(row))), row["text"])

    def _of_facts(self, cases: Sequence[Case], outputs: Sequence[str]) -> dict[str, list[bool]]:
        checks = [self.wording.check(text, facts_of(case.row)) for case, text in zip(cases, outputs, strict=True)]
        return {
            "faithful": [not each.faults for each in checks],
            "facts_missing": [bool(each.missing or each.unknown) for each in checks],
            "facts_invented": [bool(each.invented or each.numbers) for each in checks],
        }

    def wanted_metrics(self, cases: Sequence[Case], outputs: Sequence[str], prefix: str = "") -> dict[str, float]:
        values = {
            prefix + name: fmean(each) for name, each in self._of_facts(cases, outputs).items() if name in self.wanted
        }
        others = replace(self, wanted=[name for name in self.wanted if name not in _OF_FACTS])
        return values | (WritingEvaluator.wanted_metrics(others, cases, outputs, prefix) if others.wanted else {})

    def default_primary(self, cases: Sequence[Case]) -> str | None:
        return "faithful" if "faithful" in self.wanted else super().default_primary(cases)

    def countable(self) -> list[str]:
        return [*super().countable(), *_OF_FACTS]

    def counts(self, name: str, cases: Sequence[Case], outputs: Sequence[str]) -> list[list[float]]:
        if name not in _OF_FACTS:
            return super().counts(name, cases, outputs)
        return [[float(each), 1.0] for each in self._of_facts(cases, outputs)[name]]
