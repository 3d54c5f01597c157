"""The logits processor that makes a model write in a verse form."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from hfrecipes.errors import UserError
from hfrecipes.generate.constraint import Constraint, keep_allowed
from hfrecipes.generate.verse.cursor import Cursor, FormCursor
from hfrecipes.generate.verse.free import FreeCursor
from hfrecipes.generate.verse.plan import plan
from hfrecipes.generate.verse.request import VerseRequest, outline
from hfrecipes.generate.verse.spelling import speller
from hfrecipes.language.forms import Form

# What a default budget allows for free verse.
_FREE_LINES, _FREE_SYLLABLES = 16, 16


class VerseProcessor(Constraint[Cursor]):
    """Makes the tokens that `generate` adds a poem in each row's form, ended within `max_new_tokens`.

    The start and the template's text are generated too, so they do not belong in the prompt. A request that cannot
    be met raises UserError. Pass the same `max_new_tokens` to `generate`.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        forms: Sequence[str | Form | VerseRequest],
        max_new_tokens: int,
        *,
        eos_token_id: int | Sequence[int] | None = None,
    ) -> None:
        if isinstance(forms, str | Form | VerseRequest) or not forms:
            raise UserError('VerseProcessor takes a list with one form for each row of the batch, as in ["sonnet"].')
        eos = tokenizer.eos_token_id if eos_token_id is None else eos_token_id
        if eos is None:
            raise UserError("The tokenizer has no end token, so a poem could not end. Pass eos_token_id.")
        starts = [_begin(tokenizer, request, max_new_tokens) for request in forms]
        super().__init__(starts, [eos] if isinstance(eos, int) else eos)

    def advance(self, row: int, state: Cursor, token: int) -> Cursor:
        return state.after(token)

    def restrict(self, rows: Sequence[int], states: Sequence[Cursor | None], scores: torch.Tensor) -> torch.Tensor:
        return keep_allowed(scores, self.mask(states, scores))

    def mask(self, cursors: Sequence[Cursor | None], scores: torch.Tensor) -> torch.Tensor:
        """Which tokens each cursor allows, in the shape of the scores. None is a poem that has ended."""
        allowed = np.zeros(scores.shape, dtype=bool)
        for row, cursor in zip(allowed, cursors, strict=True):
            for tokens in cursor.allowed() if cursor else []:
                row[tokens[tokens < len(row)]] = True  # a tokenizer can have added tokens that the head lacks
            # A cursor with nowhere to go is a beam that was filled in with a forbidden token, at a score of -inf.
            row[self.end_tokens] = cursor is None or cursor.may_end or not row.any()
        return torch.from_numpy(allowed).to(scores.device)


def refusal(tokenizer: PreTrainedTokenizerBase, request: str | Form | VerseRequest, max_new_tokens: int) -> str | None:
    """Why a request cannot be met, or None if it can."""
    try:
        _begin(tokenizer, request, max_new_tokens)
    except UserError as error:
        return str(error)
    return None


def token_budget(tokenizer: PreTrainedTokenizerBase, request: str | Form | VerseRequest) -> int:
    """A `max_new_tokens` that leaves the model room. It raises UserError only for a request that does not parse."""
    asked = outline(request)
    sample = "the long night falls and bright stars shine through cold grey clouds"
    per_word = len(tokenizer(sample, add_special_tokens=False)["input_ids"]) / len(sample.split())
    lines = asked.form.line_count or len(asked.lines) + (0 if asked.has_template else _FREE_LINES)
    syllables = sum(line.most for line in asked.form.lines) or lines * _FREE_SYLLABLES
    # At worst each syllable is a word, and half of them take a mark or a second token. Fixed text may be all bytes.
    return int(1.5 * per_word * syllables) + 4 * lines + len(asked.fixed_text.encode()) + 1


def _begin(tokenizer: PreTrainedTokenizerBase, request: str | Form | VerseRequest, max_new_tokens: int) -> Cursor:
    asked, left = outline(request), max_new_tokens - 1
    all_given = asked.has_template or (len(asked.lines) == asked.form.line_count and not asked.unfinished)
    if asked.form.is_free and not all_given:
        free = FreeCursor.begin(speller(tokenizer), asked, left)
        _require(free.need, max_new_tokens)
        return free
    planned = plan(speller(tokenizer), asked)
    _require(planned.need, max_new_tokens)
    return FormCursor.begin(planned, left)


def _require(need: int, max_new_tokens: int) -> None:
    if need + 1 > max_new_tokens:
        raise UserError(
            f"This poem needs at least {need + 1} tokens, but max_new_tokens is {max_new_tokens}. Raise that limit."
        )
