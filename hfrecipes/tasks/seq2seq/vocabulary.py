"""What a T5 cannot spell, before one is chosen, and what any model cannot read of an input."""

import re
from collections.abc import Sequence
from itertools import islice

from hfrecipes.modeling.spec import ModelSpec

LONGEST_AT_ONCE = 1500
"""About the characters that a T5 or an encoder reads in one pass."""
_BEYOND_T5 = re.compile(r"[^ -~£€«»®°•–—‘’“”ÉÜßàáâäçèéêîóôöùûü]|[{}<^~`\\]")
_MOST_LOST = 0.01
_MOST_UNREADABLE = 0.05
"""An emoji in a source does little harm if no target has it."""
_LONGEST_SHOWN = 30


def suit_t5(pairs: Sequence[tuple[str, str]]) -> bool:
    """Whether it can take nearly all these sources and targets. It reads a line break as a space, and writes none."""
    lost = sum(len(source + target) > LONGEST_AT_ONCE or bool(_BEYOND_T5.search(target)) for source, target in pairs)
    unreadable = sum(bool(_BEYOND_T5.search(" ".join(source.split()))) for source, _ in pairs)
    return lost <= _MOST_LOST * len(pairs) and unreadable <= _MOST_UNREADABLE * len(pairs)


def unread(spec: ModelSpec, text: str) -> str:
    """A note on the first words that have the unknown token in them, which no output can copy. Empty with none."""
    unknown = spec.tokenizer.unk_token_id
    if unknown is None or unknown not in spec.tokenize(text):
        return ""
    words = (word[:_LONGEST_SHOWN] for word in text.split() if unknown in spec.tokenize(word))
    return f"the model cannot read all of {', '.join(islice(words, 3)) or 'the text'}"
