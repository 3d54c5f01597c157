"""Draws a poem towards its subject, and away from the words of its prompt."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from transformers import LogitsProcessor, PreTrainedModel, PreTrainedTokenizerBase

from hfrecipes.generate.vocabulary import token_bytes
from hfrecipes.language.keywords import content_words

# In nats. A word earns its bonus once.
_OWN_WORD, _NEAREST_WORD = 4.0, 3.0
_NEIGHBOURS = 24
_MOST_WORDS = 8
_PROMPT_WORD = re.compile(rb"\s*(Form|Title|FORM|TITLE)\W*")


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

    def steer(self, scores: Tensor, rows: Sequence[int], written: Sequence[Sequence[int]]) -> Tensor:
        """`scores` has a row for each output, of which `rows` has the request and `written` the tokens so far."""
        scores = scores.clone()
        scores[:, [token for token in self._banned if token < scores.shape[1]]] = -torch.inf
        for own, row, tokens in zip(scores, rows, written, strict=True):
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
