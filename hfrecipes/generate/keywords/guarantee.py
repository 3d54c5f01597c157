"""The constraint that an output uses every keyword of its row."""

import itertools
import random
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from statistics import fmean

from transformers import GenerationConfig, PreTrainedTokenizerBase

from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.generate.engine import TorchEngine
from hfrecipes.generate.guarantee import OutputConstraint, restrictions_of
from hfrecipes.generate.keywords import processor, search
from hfrecipes.language.keywords import covers, draw_keywords, forms, invented_numbers, is_literal, occurrences, tidy
from hfrecipes.limits import MAX_KEYWORDS

_DRAWN_FROM = 100_000
"""Characters. No window reaches further into a text."""

_USAGE = """\
from hfrecipes.constraints import KeywordProcessor

budget = model.generation_config.max_new_tokens
processor = KeywordProcessor(tokenizer, [{keywords!r}], budget{options})
"""


@dataclass(frozen=True)
class Keywords(OutputConstraint):
    """`column` holds each row's keywords. A training row with none gets some drawn from its `text`."""

    column: str = "keywords"
    _: KW_ONLY
    exact: bool = False
    """Every keyword must appear as written, and no inflection counts."""
    usual_tokens: int | None = None
    """The length over which sampling spreads the keywords. By default, the training texts' mean."""

    takes_restrictions = True

    def fit(self, usual_tokens: int) -> "Keywords":
        return replace(self, usual_tokens=self.usual_tokens or usual_tokens)

    def complete(self, row: Row, rng: random.Random) -> Row | None:
        if row.get(self.column) or "text" not in row:
            return None
        return {**row, self.column: draw_keywords(row["text"][:_DRAWN_FROM], rng)}

    def useless(self, row: Row) -> str | None:
        if len(self.requirements(row)) > MAX_KEYWORDS:
            return f"more than {MAX_KEYWORDS} keywords, the limit"
        return None if self.requirements(row) else "no keywords, and none to draw from the text"

    def _used(self, rows: Iterable[Row]) -> list[bool]:
        return [covers(row["target"], word, exact=self.exact) for row in rows for word in self.requirements(row)]

    def describe(self, rows: Iterable[Row]) -> list[str]:
        used = self._used(itertools.islice(rows, 10_000))
        return [f"Keywords that occur in their text: {sum(used):,} of {len(used):,} checked ({fmean(used):.1%})."]

    def review(self, rows: Sequence[Row]) -> str | None:
        share = fmean(self._used(rows))
        if share < 0.8:
            return f"Only {share:.0%} of the keywords occur in their texts, so the model will not learn to use them."
        return None

    def reference_key(self, row: Row) -> Hashable:
        return frozenset(word.casefold() for word in self.requirements(row))

    def requirements(self, row: Row) -> list[str]:
        keywords = row.get(self.column)
        if not isinstance(keywords, list):
            raise UserError(f"Keywords({self.column!r}) needs a list in that field. Declare the column as `list`.")
        return keywords

    def refusal(self, tokenizer: PreTrainedTokenizerBase, row: Row, budget: int) -> str | None:
        return processor.refusal(
            tokenizer, self.requirements(row), budget, exact=self.exact, restrictions=restrictions_of(row)
        )

    def budget(self, tokenizer: PreTrainedTokenizerBase, row: Row) -> int:
        """Room for the keywords, and for a few words between each two."""
        keywords = sum(len(tokenizer.tokenize(word)) + 4 for word in self.requirements(row)[:MAX_KEYWORDS])
        return keywords + 2 * restrictions_of(row).length[0]

    def search(
        self, engine: TorchEngine, prompts: Sequence[list[int]], rows: Sequence[Row], config: GenerationConfig
    ) -> list[list[int]]:
        keywords = [self.requirements(row) for row in rows]
        return search.search(
            engine.model,
            engine.spec.tokenizer,
            engine.prompt_batch(prompts),
            keywords,
            config,
            exact=self.exact,
            usual_tokens=self.usual_tokens,
            restrictions=[restrictions_of(row) for row in rows],
        )

    def tries_free_first(self, config: GenerationConfig) -> bool:
        return not config.do_sample and not any(getattr(config, name, None) for name in search.TAKING_TOKENS_BACK)

    def faults(self, output: str, row: Row) -> list[str]:
        missing = (word for word in self.requirements(row) if not covers(output, word, exact=self.exact))
        return [f"'{word}' is missing" for word in missing] + restrictions_of(row).faults(output)

    def marks(self, output: str, row: Row) -> list[tuple[int, int]]:
        # Character by character, so that each stays in its place.
        same = "".join(tidy(character) if len(tidy(character)) == 1 else character for character in output)
        lower, spans = "".join(character.lower()[0] for character in same), list[tuple[int, int]]()
        for word in self.requirements(row):
            spans += occurrences(same if is_literal(word, exact=self.exact) else lower, forms(word, exact=self.exact))
        return spans

    def note(self, output: str, row: Row) -> str:
        numbers = invented_numbers(output, " ".join([row["source"], *self.requirements(row)]))
        return f"not in the input: {', '.join(numbers)}" if numbers else ""

    def usage(self, tokenizer: PreTrainedTokenizerBase, row: Row) -> tuple[str, str]:
        options = ", exact=True" if self.exact else ""
        if self.usual_tokens:
            options += f", usual_tokens={self.usual_tokens}"
        code = _USAGE.format(keywords=self.requirements(row), options=options)
        return "On its own the model may skip a keyword. With the hfrecipes package, every one is guaranteed:", code
