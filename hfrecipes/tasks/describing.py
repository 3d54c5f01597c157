"""Writes for a row of facts: freely at first, and by a search where that is not faithful."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from transformers import GenerationConfig

from hfrecipes.data.facts import written_facts
from hfrecipes.data.records import TrainedColumns, listing
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.generate.decoding import split_end
from hfrecipes.generate.engine import Engine, by_budget, with_budget
from hfrecipes.generate.keywords.processor import refusal
from hfrecipes.generate.keywords.search import search
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.generate.predictor import Prediction, Predictor, Usage, refused
from hfrecipes.language.facts import Wording, quote_spans
from hfrecipes.language.keywords import covers
from hfrecipes.language.restrictions import Restrictions
from hfrecipes.modeling.prompts import Prompter
from hfrecipes.tasks.text_to_text import TextToText

logger = logging.getLogger("hfrecipes")


def facts_of(row: Row) -> dict[str, str]:
    if not isinstance(facts := row.get("facts"), Mapping):
        raise UserError(f"The objective reads `facts`, a dict, and {row.get('_place', 'the input')} has none.")
    return {str(name): str(value) for name, value in facts.items()}


def source_for(facts: Mapping[str, str]) -> str:
    return f"Describe: {written_facts(facts)}"


@dataclass(frozen=True)
class Describer(Predictor):
    settings: TextToText
    candidates: int
    prompter: Prompter
    wording: Wording
    writer: Predictor
    """Writes freely."""
    _told: set[str] = field(default_factory=set)

    writes_text = True
    must_stop = True

    @property
    def takes_restrictions(self) -> bool:
        return self.settings.constrained

    @property
    def trained_columns(self) -> TrainedColumns:
        unused = [column.name for column in self.wording.columns if column.how == "unsaid"]
        return TrainedColumns([column.name for column in self.wording.columns if column.name not in unused], unused)

    def predict(self, engine: Engine, rows: Sequence[Row], options: GenerationOptions) -> list[list[Prediction]]:
        rows = [row | {"source": source_for(self.wording.to_say(facts_of(row)))} for row in rows]
        results = [
            [self._judged(each, row) for each in samples] if self._is_usable(row) else self._refused(options)
            for row, samples in zip(rows, self.writer.predict(engine, rows, options), strict=True)
        ]
        if options.free or not self.settings.constrained:
            return results
        config, budgets = self._search_config(engine, options), {}
        may_grow = not options.max_new_tokens and "max_new_tokens" not in options.config
        for at, (row, samples) in enumerate(zip(rows, results, strict=True)):
            if samples[0].status == "refused" or not any(any(self._faults(each, row)) for each in samples):
                continue
            quoted = len(engine.spec.tokenize(" ".join(self._quotes(row))))
            wanted = max(config.max_new_tokens, may_grow * 2 * (quoted + self._restrictions(row).length[0]))
            budget = engine.room_for_output(self._prompt(row), wanted)
            if reason := refusal(
                engine.spec.tokenizer, self._quotes(row), budget, restrictions=self._restrictions(row)
            ):
                results[at] = refused(reason, options)
            else:
                budgets[at] = budget
        for budget, group in by_budget(budgets).items():
            found = self._search(engine, [rows[at] for at in group], with_budget(config, budget))
            for at, candidates in zip(group, found, strict=True):
                results[at] = self._best([*results[at], *candidates], rows[at], options)
        return results

    def _is_usable(self, row: Row) -> bool:
        if unused := [name for name in self.wording.unused(facts_of(row)) if name not in self._told]:
            logger.warning(f"Training had no column {listing(unused)}, so the texts leave that out.")
            self._told.update(unused)
        return bool(self.wording.to_say(facts_of(row)))

    def _refused(self, options: GenerationOptions) -> list[Prediction]:
        names = listing(column.name for column in self.wording.columns if column.how != "unsaid")
        return refused(f"it has none of the facts that the model knows: {names}", options)

    def _quotes(self, row: Row) -> list[str]:
        return [quote for each in self.wording.quotes(facts_of(row)).values() for quote in each]

    def _restrictions(self, row: Row) -> Restrictions:
        return self.wording.restrictions(facts_of(row), row.get("_restrictions") or Restrictions())

    def _prompt(self, row: Row) -> list[int]:
        return self.prompter.prompt(row["source"], row.get("_shots", ())) + self.prompter.lead()

    def _judged(self, prediction: Prediction, row: Row) -> Prediction:
        if prediction.status == "refused":
            return prediction
        marks = [span for quote in self._quotes(row) for span in quote_spans(prediction.output, quote)]
        return replace(prediction, note=str(self.wording.check(prediction.output, facts_of(row))), marks=marks)

    def _faults(self, prediction: Prediction, row: Row) -> tuple[bool, bool, int]:
        """The gravest first: whether it breaks a guarantee, whether it is cut off, and how many facts are wrong."""
        text = prediction.output
        is_kept = all(covers(text, quote) for quote in self._quotes(row)) and not self._restrictions(row).faults(text)
        return not is_kept, prediction.status != "ok", self.wording.check(text, facts_of(row)).faults

    def _search_config(self, engine: Engine, options: GenerationOptions) -> GenerationConfig:
        config = options.resolve(engine.generation_config)
        config.no_repeat_ngram_size = {**self.settings.generation, **options.config}.get("no_repeat_ngram_size")
        config.num_return_sequences = max(self.candidates, options.samples)
        config.num_beams = 1 if config.do_sample else max(config.num_beams, config.num_return_sequences)
        return config

    def _search(self, engine: Engine, rows: Sequence[Row], config: GenerationConfig) -> Iterator[list[Prediction]]:
        spec, count = engine.spec, config.num_return_sequences
        prompts = engine.prompt_batch([self._prompt(row) for row in rows])
        config = self.prompter.ending_at_shots(config, [row.get("_shots", ()) for row in rows])
        quotes, restrictions = list(map(self._quotes, rows)), list(map(self._restrictions, rows))
        outputs = search(engine.model, spec.tokenizer, prompts, quotes, config, restrictions=restrictions)
        for at, row in enumerate(rows):
            split = (split_end(ids, config) for ids in outputs[at * count : (at + 1) * count])
            yield [
                self._judged(Prediction(spec.detokenize(ids).strip(), "ok" if ended else "cut_off"), row)
                for ids, ended in split
            ]

    def _best(self, candidates: list[Prediction], row: Row, options: GenerationOptions) -> list[Prediction]:
        faults = {each: self._faults(each, row) for each in candidates}
        kept = sorted((each for each in faults if not faults[each][0]), key=faults.__getitem__)
        return (kept * options.samples)[: options.samples] or refused("no output had every quoted value", options)

    def usage(self, made_up_row: Callable[[Row], Row]) -> Usage:
        facts = {column.name: "…" for column in self.wording.columns if column.how != "unsaid"}
        code = self.prompter.setup_code(source_for(facts), lead=True) + self.prompter.output_code()
        checked = "On its own the model may miss or add a fact. To have them checked, with the hfrecipes package:"
        return Usage(
            "text-generation", code, {checked: "# hfrecipes generate table2text --model NAME --data rows.csv\n"}
        )
