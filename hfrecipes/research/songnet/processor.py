"""The logits processor that holds SongNet to a pattern's lengths, marks, kept characters and rhyme."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from hfrecipes.errors import UserError
from hfrecipes.generate.constraint import Constraint, keep_allowed
from hfrecipes.research.songnet.model import ANY_CHARACTER, RHYME_SLOT, streams, token_ids
from hfrecipes.research.songnet.patterns import BLANK, RHYME, RHYME_CLASSES, Pattern, rhyme_class

_NO_CLASS = RHYME_CLASSES


class CiProcessor(Constraint[tuple[int, ...]]):
    """Guarantees each row's template under plain `model.generate`, which takes `inputs()` and `max_new_tokens`.

    In a template `_` is any character, `*` one that rhymes, and all else is kept. `tunes` names each row's tune.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, templates: Sequence[str | Pattern], tunes: Sequence[str] | None = None
    ) -> None:
        patterns = [each if isinstance(each, Pattern) else Pattern.of_template(each) for each in templates]
        if tunes is not None:
            patterns = [Pattern(each.lines, tune) for each, tune in zip(patterns, tunes, strict=True)]
        for pattern in patterns:
            if reason := refusal(tokenizer, pattern):
                raise UserError(f"The template cannot be filled: {reason}.")
        super().__init__([()] * len(patterns), [tokenizer.eos_token_id])
        self._tokenizer, self._patterns = tokenizer, patterns
        self._classes = _token_classes(tokenizer, len(tokenizer))
        self._by_class = torch.arange(RHYME_CLASSES + 1)[:, None] == torch.tensor(self._classes)  # (class, token)
        self._blank, self._slot = tokenizer.convert_tokens_to_ids([ANY_CHARACTER, RHYME_SLOT])
        self._templates = [_Template(pattern, token_ids(tokenizer, pattern.lines)) for pattern in patterns]
        self.max_new_tokens = max(len(template.tokens) for template in self._templates)

    def inputs(self) -> dict[str, Tensor]:
        """SongNet's arguments: the start token, and each row's streams."""
        rows = [streams(self._tokenizer, pattern) for pattern in self._patterns]
        padded = {name: pad_sequence([torch.tensor(row[name]) for row in rows], batch_first=True) for name in rows[0]}
        start = torch.full((len(rows), 1), self._tokenizer.bos_token_id)
        return {"input_ids": start, "attention_mask": torch.ones_like(start), **padded}

    def advance(self, row: int, state: tuple[int, ...], token: int) -> tuple[int, ...]:
        return (*state, token)

    def restrict(self, rows: Sequence[int], states: Sequence[tuple[int, ...] | None], scores: Tensor) -> Tensor:
        """A state is the tokens written so far."""
        allowed = torch.zeros(scores.shape, dtype=torch.bool)
        characters = self._by_class[:_NO_CLASS].any(0)
        for at, (row, generated) in enumerate(zip(rows, states, strict=True)):
            template = self._templates[row]
            wanted = template.tokens[min(self.step, len(template.tokens) - 1)]
            if generated is None:
                allowed[at, self.end_tokens] = True
            elif wanted not in (self._blank, self._slot):
                allowed[at, wanted] = True
            elif self.step in template.ends and template.slots:
                allowed[at, : len(characters)] = self._line_end(template, generated, wanted == self._slot)
            else:
                allowed[at, : len(characters)] = characters
        return keep_allowed(scores, allowed.to(scores.device))

    def _line_end(self, template: "_Template", generated: Sequence[int], is_slot: bool) -> Tensor:
        """Slots share a class. Other lines stay out of it, and out of any class that would then outnumber it."""
        known = {at: generated[at] if at < len(generated) else template.tokens[at] for at in template.ends}
        classes = {at: self._classes[token] if token < len(self._classes) else _NO_CLASS for at, token in known.items()}
        chosen = template.given if template.given is not None else classes[template.slots[0]]
        others = Counter(each for at, each in classes.items() if at not in template.slots)
        usable = [each for each in range(RHYME_CLASSES) if self._by_class[each].any()]
        if not is_slot:
            fitting = [each for each in usable if each != chosen and others[each] + 1 < len(template.slots)]
            return self._by_class[fitting or usable].any(0)
        if chosen == _NO_CLASS:
            rich = [each for each in usable if self._by_class[each].sum() >= len(template.slots)]
            return self._by_class[[each for each in rich if not others[each]] or rich or usable].any(0)
        fresh = self._by_class[chosen].clone()
        fresh[[token for token in known.values() if token < len(fresh)]] = False  # A character is no rhyme for itself.
        return fresh if fresh.any() else self._by_class[chosen]


class _Template:
    def __init__(self, pattern: Pattern, tokens: list[int]) -> None:
        self.tokens, self.given = tokens, pattern.given_class
        self.ends = [end - 3 for end in accumulate(len(line) + 1 for line in pattern.lines)]
        """The step of each line's last character, which its mark and the line end follow."""
        self.slots = [self.ends[number] for number in pattern.slots]


def refusal(tokenizer: PreTrainedTokenizerBase, pattern: Pattern) -> str | None:
    kept = [each for each in dict.fromkeys("".join(pattern.lines)) if each not in (BLANK, RHYME)]
    if missing := [each for each in kept if tokenizer.convert_tokens_to_ids(each) == tokenizer.unk_token_id]:
        return f"the model's vocabulary has no {' '.join(missing)}"
    if pattern.slots and pattern.given_class not in (None, *_token_classes(tokenizer, len(tokenizer))):
        return "the model's vocabulary has no rhyme for the kept line ends"
    return None


@lru_cache(maxsize=4)
def _token_classes(tokenizer: PreTrainedTokenizerBase, size: int) -> list[int]:
    """Each token's rhyme class. Only Chinese characters have one, so this also tells them from marks and symbols."""
    tokens = tokenizer.convert_ids_to_tokens(range(size))
    classes = (rhyme_class(token) if len(token) == 1 else None for token in tokens)
    return [_NO_CLASS if each is None else each for each in classes]
