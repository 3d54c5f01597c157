"""Describe a row of facts, and keep to them."""

import itertools
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from transformers import GenerationConfig

from hfrecipes.data.cells import written_facts
from hfrecipes.data.records import TrainedColumns, listing
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.generate.engine import Engine, TorchEngine, batched, by_budget, with_budget
from hfrecipes.generate.guarantee import restrictions_of
from hfrecipes.generate.keywords.processor import refusal
from hfrecipes.generate.keywords.search import search
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.generate.predictor import Prediction, Usage, refused
from hfrecipes.language.facts import Wording, learn_wording, quote_spans
from hfrecipes.language.keywords import Restrictions, covers
from hfrecipes.metrics.stats import Measured
from hfrecipes.modeling.private import TRAINING_VALUES
from hfrecipes.modeling.prompts import Shot
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.recipe.settings import Settings
from hfrecipes.recipe.spec import Recipe
from hfrecipes.tasks.base import Task
from hfrecipes.tasks.encoding import DataWarning, Encoded, Example, text_field
from hfrecipes.tasks.evaluator import Case
from hfrecipes.tasks.objective import Suggestion, enough_epochs
from hfrecipes.tasks.seq2seq.task import TextToText, Writer, short_t5_settings
from hfrecipes.tasks.writing import OF_REFERENCES, WritingEvaluator

logger = logging.getLogger("hfrecipes")

LEARNED_ROWS = 20_000
_STEPS = 45
_LONGEST_READ = 5_000
"""Characters of a text."""
_OF_FACTS = ("faithful", "facts_missing", "facts_invented")
_HOW = {
    "quoted": "Quoted, and so guaranteed",
    "worded": "Put in other words, and read back",
    "unchecked": "Put in other words that cannot be read back, and so not checked",
    "unsaid": "Never mentioned in the texts, and so left out",
}
_SILENT = "Values that the texts pass over, and so left out"


def facts_of(row: Row) -> dict[str, str]:
    if not isinstance(facts := row.get("facts"), Mapping):
        raise UserError(f"The objective reads `facts`, a dict, and {row.get('_place', 'the input')} has none.")
    return {str(name): str(value) for name, value in facts.items()}


def source_for(facts: Mapping[str, str]) -> str:
    return f"Describe: {written_facts(facts)}"


@dataclass
class Describer(Writer):
    settings: "TableToText"
    wording: Wording
    _told: set[str] = field(default_factory=set)

    @property
    def takes_restrictions(self) -> bool:
        return self.settings.constrained

    @property
    def trained_columns(self) -> TrainedColumns:
        unused = [column.name for column in self.wording.columns if column.how == "unsaid"]
        return TrainedColumns([column.name for column in self.wording.columns if column.name not in unused], unused)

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
        encoded = self.encode_pair(source_for(stated), text, scoring)
        warning = DataWarning("the text leaves a fact out, and is trained without that one", ", ".join(left_out))
        return replace(encoded, warnings=[warning]) if left_out and not encoded.warnings else encoded

    def review(self, rows: Iterable[Row]) -> str:
        names = {said: [each.name for each in self.wording.columns if each.how == how] for how, said in _HOW.items()}
        names[_SILENT] = [f"{each.name}: {value}" for each in self.wording.columns for value in each.silent]
        return " ".join(f"{said}: {listing(each, 50)}." for said, each in names.items() if each)

    def predict(self, engine: Engine, rows: Sequence[Row], options: GenerationOptions) -> list[list[Prediction]]:
        """A row is written freely first. Only one whose text has a fault is searched for."""
        unused = {name: None for row in rows for name in self.wording.unused(facts_of(row)) if name not in self._told}
        if unused:
            logger.warning(f"Training had no column {listing(unused)}, so the texts leave that out.")
            self._told.update(unused)
        rows = [row | {"source": source_for(self.wording.to_say(facts_of(row)))} for row in rows]
        known = listing(self.trained_columns.used)
        no_facts = refused(f"it has none of the facts that the model knows: {known}", options)
        results = [
            [self._judged(each, row) for each in samples] if self.wording.to_say(facts_of(row)) else no_facts
            for row, samples in zip(rows, super().predict(engine, rows, options), strict=True)
        ]
        if options.free or not self.settings.constrained:
            return results
        config, budgets = self._config(engine, rows, options), {}
        config.num_return_sequences = max(self.settings.candidates, options.samples)
        config.num_beams = 1 if config.do_sample else max(config.num_beams, config.num_return_sequences)
        for at, (row, samples) in enumerate(zip(rows, results, strict=True)):
            if samples[0].status == "refused" or not any(any(self._faults(each, row)) for each in samples):
                continue
            quotes, restrictions, wanted = self._quotes(row), self._restrictions(row), config.max_new_tokens
            if not options.limits_tokens:
                wanted = max(wanted, 2 * (len(engine.spec.tokenize(" ".join(quotes))) + restrictions.length[0]))
            budget = engine.room_for_output(self._prompt(row), wanted)
            if reason := refusal(engine.spec.tokenizer, quotes, budget, restrictions=restrictions):
                results[at] = refused(reason, options)
            else:
                budgets[at] = budget
        for budget, group in by_budget(budgets).items():
            outputs = self._search(engine.in_torch(), [rows[at] for at in group], with_budget(config, budget))
            for at, generated in zip(group, batched(outputs, config.num_return_sequences), strict=True):
                candidates = [self._judged(self._read(ids, rows[at], config, None), rows[at]) for ids in generated]
                best = self._best([*results[at], *candidates], rows[at], options)
                results[at] = [replace(each, free=results[at][0].free) for each in best]
        return results

    def _quotes(self, row: Row) -> list[str]:
        return [quote for each in self.wording.quotes(facts_of(row)).values() for quote in each]

    def _restrictions(self, row: Row) -> Restrictions:
        return self.wording.restrictions(facts_of(row), restrictions_of(row))

    def _judged(self, prediction: Prediction, row: Row) -> Prediction:
        if prediction.status == "refused":
            return prediction
        marks = [span for quote in self._quotes(row) for span in quote_spans(prediction.output, quote)]
        return replace(prediction, note=str(self.wording.check(prediction.output, facts_of(row))), marks=marks)

    def _faults(self, prediction: Prediction, row: Row) -> tuple[bool, bool, int, int]:
        """The gravest first: a broken guarantee, being cut off, wrong facts, and doubtful words."""
        text, check = prediction.output, self.wording.check(prediction.output, facts_of(row))
        is_kept = all(covers(text, quote) for quote in self._quotes(row)) and not self._restrictions(row).faults(text)
        return not is_kept, prediction.status != "ok", check.faults, len(check.claims + check.reused)

    def _search(self, engine: TorchEngine, rows: Sequence[Row], config: GenerationConfig) -> list[list[int]]:
        prompts = engine.prompt_batch([self._prompt(row) for row in rows])
        quotes, restrictions = list(map(self._quotes, rows)), list(map(self._restrictions, rows))
        return search(engine.model, engine.spec.tokenizer, prompts, quotes, config, restrictions=restrictions)

    def _best(self, candidates: list[Prediction], row: Row, options: GenerationOptions) -> list[Prediction]:
        faults = {each: self._faults(each, row) for each in candidates}
        kept = sorted((each for each in faults if not faults[each][0]), key=faults.__getitem__)
        return (kept * options.samples)[: options.samples] or refused("no output had every quoted value", options)

    def usage(self, made_up_row: Callable[[Row], Row]) -> Usage:
        source = source_for(dict.fromkeys(self.trained_columns.used, "…"))
        code = self.prompter.setup_code(source, lead=True) + self.prompter.output_code()
        checked = "On its own the model may miss or add a fact. To have them checked, with the hfrecipes package:"
        command = "# hfrecipes generate table2text --model NAME --data rows.csv\n"
        return Usage("text-generation", code, {checked: command})


@dataclass(frozen=True, kw_only=True)
class TableToText(TextToText):
    """Reads the fields `facts`, a dict of texts, and `text`."""

    candidates: int = 6
    """How many texts are compared for a row whose first is not faithful."""

    known_metrics = (*_OF_FACTS, *OF_REFERENCES)
    has_own_guarantee = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.constraint or not 1 <= self.candidates <= 100:
            raise UserError("TableToText takes no constraint, and objective.candidates from 1 to 100.")

    def corpus_text(self, row: Row) -> str:
        return text_field(row, "text")

    def data_defaults(self, recipe: Recipe, rows: Iterable[Row], named: ModelSpec | None) -> Suggestion | None:
        return enough_epochs(recipe, sum(1 for _ in itertools.islice(rows, LEARNED_ROWS)), _STEPS)

    def short_run_defaults(self, spec: ModelSpec, rate: float) -> Settings:
        return short_t5_settings(spec)

    def output_faults(self, output: str, row: Row, spec: ModelSpec | None) -> list[str]:
        if not (spec and hasattr(spec.config, "wording")):
            return []
        check = Wording.from_json(json.loads(spec.config.wording)).check(output, facts_of(row))
        return [*check.missing, *check.invented, *check.numbers, *check.reused]

    def update_config(self, spec: ModelSpec, rows: Iterable[Row]) -> ModelSpec:
        pairs = [(facts_of(row), self.corpus_text(row)[:_LONGEST_READ]) for row in itertools.islice(rows, LEARNED_ROWS)]
        wording = learn_wording(pairs, spec.reading)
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
        wording = Wording.from_json(json.loads(spec.config.wording))
        if not wording.has_values:
            logger.warning(
                f"{spec.name} came without its run's {TRAINING_VALUES}. Quoted values are guaranteed, but facts in "
                "other words and other rows' names are not checked. For those, use the run's folder."
            )
        method = {"constrained": self.constrained, **self.generation, "baseline": None}
        evaluator = _FactEvaluator(wanted=self.metric_names, method=method, wording=wording, has_free=self.constrained)
        return Describer(self, spec, evaluator, wording)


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

    def measure(self, names: Sequence[str], cases: Sequence[Case], outputs: Sequence[str]) -> Mapping[str, Measured]:
        checks = [self.wording.check(text, facts_of(case.row)) for case, text in zip(cases, outputs, strict=True)]
        of_facts = {
            "faithful": [(not each.faults, 1) for each in checks],
            "facts_missing": [(bool(each.missing or each.unknown), 1) for each in checks],
            "facts_invented": [(bool(each.invented or each.numbers), 1) for each in checks],
        }
        of_words = super().measure([name for name in names if name not in of_facts], cases, outputs)
        return {**{name: of_facts[name] for name in of_facts if name in names}, **of_words}

    def default_primary(self, cases: Sequence[Case]) -> str | None:
        return "faithful" if "faithful" in self.wanted else super().default_primary(cases)

    def countable(self) -> list[str]:
        return [*super().countable(), *_OF_FACTS]
