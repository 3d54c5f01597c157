"""Spells a ci pattern out as SongNet's three streams."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from hfrecipes.research.songnet.patterns import BLANK, RHYME, Pattern

LINE_END, ANY_CHARACTER, RHYME_SLOT = "</s>", "<c1>", "<c2>"
SYMBOLS = (LINE_END, ANY_CHARACTER, RHYME_SLOT)

# In the segment and countdown streams, 0 is padding and the numbers start after these two.
_AT_LINE_END, _AT_END, _FIRST_NUMBER = 1, 2, 3


def token_ids(tokenizer: PreTrainedTokenizerBase, lines: Sequence[str]) -> list[int]:
    """One id for each character, a line end after each line, and the end token."""
    symbols = {BLANK: ANY_CHARACTER, RHYME: RHYME_SLOT}
    tokens = [token for line in lines for token in (*(symbols.get(each, each) for each in line), LINE_END)]
    return [*tokenizer.convert_tokens_to_ids(tokens), tokenizer.eos_token_id]


def streams(tokenizer: PreTrainedTokenizerBase, pattern: Pattern) -> dict[str, list[int]]:
    segments, countdowns = [], []
    for number, line in enumerate(pattern.lines):
        segments += [_FIRST_NUMBER + number] * len(line) + [_AT_LINE_END]
        countdowns += [_FIRST_NUMBER + left for left in reversed(range(len(line)))] + [_AT_LINE_END]
    return {
        "format_ids": token_ids(tokenizer, pattern.lines),
        "segment_ids": [*segments, _AT_END],
        "countdown_ids": [*countdowns, _AT_END],
        "tune_ids": tokenizer.convert_tokens_to_ids(list(pattern.tune)) or [tokenizer.pad_token_id],
    }
