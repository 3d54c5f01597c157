"""The logits processors that make a model write in a verse form, and on its subject."""

import re
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import LogitsProcessor, PreTrainedModel, PreTrainedTokenizerBase

from hfrecipes.errors import UserError
from hfrecipes.generate.constraint import Constraint, end_tokens, keep_allowed, token_bytes, vocabulary_of
from hfrecipes.generate.verse.cursor import Cursor, FormCursor, FreeCursor
from hfrecipes.generate.verse.plan import VerseRequest, outline, plan
from hfrecipes.generate.verse.spelling import speller
from hfrecipes.language.forms import Form
from hfrecipes.language.keywords import content_words

# What a default budget allows for free verse.
_FREE_LINES, _FREE_SYLLABLES = 16, 16

# In nats. A word earns its bonus once.
_OWN_WORD, _NEAREST_WORD = 4.0, 3.0
_NEIGHBOURS = 24
_MOST_WORDS = 8
_PROMPT_WORD = re.compile(rb"\s*(Form|Title|FORM|TITLE)\W*")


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
        ends = end_tokens(tokenizer, eos_token_id)
        if not ends:
            raise UserError("The tokenizer has no end token, so a poem could not end. Pass eos_token_id.")
        super().__init__([_begin(tokenizer, request, max_new_tokens) for request in forms], ends)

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
    spelling = speller(vocabulary_of(tokenizer))
    is_free = asked.form.is_free and not all_given
    start = FreeCursor.begin(spelling, asked, left) if is_free else plan(spelling, asked)
    if start.need > left:
        raise UserError(
            f"This poem needs at least {start.need + 1} tokens, but max_new_tokens is {max_new_tokens}. "
            "Raise that limit."
        )
    return start if isinstance(start, FreeCursor) else FormCursor.begin(start, left)


class Subjects(LogitsProcessor):
    """Raises each row's subject words, and the words nearest to them in the model's own embeddings."""

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, subjects: Sequence[str], prompt_length: int
    ) -> None:
        self._start, pieces = prompt_length, token_bytes(tokenizer)
        embeddings = model.get_input_embeddings().weight.detach()
        pieces = pieces[: len(embeddings)]
        self._banned = [token for token, piece in enumerate(pieces) if piece and _PROMPT_WORD.fullmatch(piece)]
        self._spellings = [
            [
                tokenizer.encode(f" {word.lower()}", add_special_tokens=False)
                for word in content_words(subject)[:_MOST_WORDS]
            ]
            for subject in subjects
        ]
        self._related: list[dict[int, float]] = [{} for _ in subjects]
        words = [token for token, piece in enumerate(pieces) if piece and re.fullmatch(rb" [a-z]{3,}", piece)]
        if not (words and any(self._spellings)):
            return
        centre = embeddings[words].float().mean(0)
        known = functional.normalize(embeddings[words].float() - centre, dim=1)
        for related, spellings in zip(self._related, self._spellings, strict=True):
            for spelling in spellings:
                alike = known @ functional.normalize(embeddings[spelling].float().mean(0) - centre, dim=0)
                for rank, at in enumerate(alike.topk(min(_NEIGHBOURS, len(words))).indices.tolist()):
                    bonus = _NEAREST_WORD * (1 - rank / (2 * _NEIGHBOURS))
                    related[words[at]] = max(bonus, related.get(words[at], 0.0))

    def steer(self, scores: Tensor, rows: Sequence[int], generated: Sequence[Sequence[int]]) -> Tensor:
        """`scores` has a row for each output, of which `rows` has the request and `generated` the tokens so far."""
        scores = scores.clone()
        scores[:, [token for token in self._banned if token < scores.shape[1]]] = -torch.inf
        for own, row, tokens in zip(scores, rows, generated, strict=True):
            if bonuses := self._bonuses(row, list(tokens)):
                own[list(bonuses)] += own.new_tensor(list(bonuses.values()))
        return scores

    def _bonuses(self, row: int, tokens: list[int]) -> dict[int, float]:
        used = set(tokens)
        said = len(used & self._related[row].keys())
        bonuses = {token: bonus / (1 + said / 2) for token, bonus in self._related[row].items() if token not in used}
        for spelling in self._spellings[row]:
            if not used.issuperset(spelling):
                begun = max(size for size in range(len(spelling)) if not size or tokens[-size:] == spelling[:size])
                bonuses[spelling[begun]] = _OWN_WORD
        return bonuses

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        copies = len(input_ids) // len(self._related)
        return self.steer(scores, [at // copies for at in range(len(input_ids))], input_ids[:, self._start :].tolist())
