"""The constraint that an output keeps a verse form."""

import itertools
import logging
import random
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from transformers import GenerationConfig, PreTrainedTokenizerBase

from hfrecipes.data.spec import Row
from hfrecipes.generate.engine import TorchEngine
from hfrecipes.generate.guarantee import OutputConstraint
from hfrecipes.generate.verse import processor, search
from hfrecipes.generate.verse.plan import VerseRequest, broken, outline
from hfrecipes.language.forms import measure, readings
from hfrecipes.language.keywords import content_words, draw_keywords
from hfrecipes.language.lexicon import pronunciations, unknown_words, words

logger = logging.getLogger("hfrecipes")

_DRAWN_FROM = 10_000
_NUMBERING = re.compile(r"\b(?:(?i:sonnet|poem|haiku|limerick|untitled)|[IVXLCDM]+)\b|\d+")
"""What a title such as "Sonnet XVIII" is made of."""

_USAGE = """\
from hfrecipes.constraints import VerseProcessor

budget = {budget}
processor = VerseProcessor(tokenizer, [{form!r}], budget)
"""


def measure_form(poem: str) -> str:
    """The form to label a poem with: a named one, its shape written out, or free verse of its length."""
    return str(measure(poem))


@dataclass(frozen=True)
class Verse(OutputConstraint):
    """`field` holds each row's form, which the mapper also puts in the prompt."""

    field: str = "form"
    _: KW_ONLY
    subject: str | None = None
    """The column that says what a poem is about. A training poem where it says nothing gets words drawn from it."""

    needs_input = False
    search_cost = 8
    options: ClassVar[Mapping[str, str]] = {
        "form": "sonnet, quatrain, couplet, limerick, haiku or free",
        "start": "",
        "template": "The _ sea _ _",
    }

    def request(self, form: str | None, template: str | None, start: str | None) -> Row:
        asked = outline(VerseRequest(form, template, start))
        if not asked.form.is_free and (estimated := unknown_words(asked.fixed_text.replace("_", " "))):
            guesses = ", ".join(f"{word} ({pronunciations(word)[0].syllables})" for word in estimated)
            logger.info(f"These words are not in the lexicon, so their syllables are estimated: {guesses}.")
        name = f"free:{len(asked.lines)}" if template and not asked.form.line_count else form and str(asked.form)
        return {key: value for key, value in {self.field: name, "template": template, "start": start}.items() if value}

    def complete(self, row: Row, rng: random.Random) -> Row | None:
        if not self.subject or "text" not in row or content_words(_NUMBERING.sub("", row.get(self.subject) or "")):
            return None
        drawn = draw_keywords(row["text"][:_DRAWN_FROM], rng)[: rng.randint(1, 3)]
        return row | {self.subject: ", ".join(drawn).title()}

    def example(self) -> Row:
        return {self.field: "couplet"}

    def unfit(self, tokenizer: PreTrainedTokenizerBase) -> str | None:
        ids = tokenizer("a\nb", add_special_tokens=False)["input_ids"]
        return None if "\n" in tokenizer.decode(ids) else "its tokenizer cannot write a line break"

    def review(self, rows: Sequence[Row]) -> str:
        names = Counter(
            name if name.isalpha() else "other" for name in (row[self.field].partition(":")[0] for row in rows)
        )
        text = "\n".join(row["target"] for row in rows)
        unknown = unknown_words(text)
        found = "Forms: " + ", ".join(f"{count:,} {name}" for name, count in names.most_common()) + "."
        if not unknown:
            return found
        return (
            f"{found} {len(unknown):,} of the {len(set(words(text))):,} different words are not in the lexicon, "
            f"such as {', '.join(unknown[:3])}; their sounds are estimated from their spelling."
        )

    def _asked(self, row: Row) -> VerseRequest:
        return VerseRequest(row.get(self.field), row.get("template"), row.get("start"))

    def requirements(self, row: Row) -> list[str]:
        return [row.get(self.field) or "free"]

    def budget(self, tokenizer: PreTrainedTokenizerBase, row: Row) -> int:
        return processor.token_budget(tokenizer, self._asked(row))

    def refusal(self, tokenizer: PreTrainedTokenizerBase, row: Row, budget: int) -> str | None:
        return processor.refusal(tokenizer, self._asked(row), budget)

    def search(
        self, engine: TorchEngine, prompts: Sequence[list[int]], rows: Sequence[Row], config: GenerationConfig
    ) -> list[list[int]]:
        asked, subjects = [self._asked(row) for row in rows], [row.get(self.subject or "") or "" for row in rows]
        return search.search(engine.model, engine.spec.tokenizer, engine.prompt_batch(prompts), asked, config, subjects)

    def faults(self, output: str, row: Row) -> list[str]:
        return broken(output, self._asked(row))

    def marks(self, output: str, row: Row) -> list[tuple[int, int]]:
        """Each last word that rhymes with another."""
        ends = list(re.finditer(r"([^\W\d_]+(?:['’][^\W\d_]+)*)[^\w\n]*$", output, re.MULTILINE))
        sounds = [{sound for _, sound in readings(end[1])} - {""} for end in ends]
        pairs = itertools.permutations(zip(ends, sounds, strict=True), 2)
        return sorted({a.span(1) for (a, ours), (b, theirs) in pairs if ours & theirs and a[1].lower() != b[1].lower()})

    def usage(self, tokenizer: PreTrainedTokenizerBase, row: Row) -> tuple[str, str]:
        code = _USAGE.format(form=self.requirements(row)[0], budget=self.budget(tokenizer, row))
        return "On its own the model only tries for the form. With the hfrecipes package, it is guaranteed:", code
