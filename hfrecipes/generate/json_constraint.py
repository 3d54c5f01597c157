"""Holds decoding to a grammar, and completes JSON that ran out of tokens."""

import string
from collections import Counter
from collections.abc import Collection, Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from hfrecipes.generate.constraint import Constraint, keep_allowed
from hfrecipes.generate.json_grammar import matcher_for
from hfrecipes.generate.vocabulary import token_bytes

_MOST_FILLED = 20_000
"""Bytes."""
_IN_A_TEXT = b'"' + (string.digits + string.ascii_letters + string.punctuation + " ").encode() + bytes(range(128, 256))
_BETWEEN_VALUES = b'}],"n0f[{'
_tokenizers: WeakKeyDictionary[PreTrainedTokenizerBase, LLTokenizer] = WeakKeyDictionary()


class _Vocabulary:
    """What llguidance asks of a tokenizer. A special token's bytes start with 0xFF, which no text has."""

    bos_token_id = None

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        spelled = [*token_bytes(tokenizer), None]
        self.tokens = [each or b"\xff<%d>" % at for at, each in enumerate(spelled)]
        self.eos_token_id = len(spelled) - 1

    def __call__(self, text: object) -> list[int]:
        return []  # It is asked only for forced tokens, which the grammar switches off.


class GrammarConstraint(Constraint[LLMatcher]):
    """A grammar for each row. Where the vocabulary cannot go on, the output ends, for `completed` to finish."""

    needs_only_states = True

    def __init__(self, tokenizer: PreTrainedTokenizerBase, grammars: Sequence[str], ends: Collection[int]) -> None:
        if tokenizer not in _tokenizers:
            _tokenizers[tokenizer] = LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer)))
        self._size = _tokenizers[tokenizer].eos_token
        super().__init__([matcher_for(each, _tokenizers[tokenizer]) for each in grammars], ends)
        self.errors: dict[int, str] = {}
        """llguidance's, by row. Such a row's output ends early."""

    def advance(self, row: int, state: LLMatcher, token: int) -> LLMatcher | None:
        following = state.deep_copy()  # Beams and samples share their past.
        # A beam that is out of the race may take any token, which is no error.
        is_allowed = token < self._size and following.validate_tokens([token]) and following.consume_token(token)
        self._note_error(row, following)
        return following if is_allowed else None

    def _note_error(self, row: int, state: LLMatcher) -> None:
        if state.is_error() and state.stop_reason() != "NoExtensionBias":
            self.errors.setdefault(row, state.get_error().partition("\n")[0][:200])

    def restrict(self, rows: Sequence[int], states: Sequence[LLMatcher | None], scores: Tensor) -> Tensor:
        allowed, size = np.zeros(scores.shape, bool), min(self._size, scores.shape[1])
        for row, mask, state in zip(rows, allowed, states, strict=True):
            if state is not None and not state.is_stopped():
                mask[:size] = np.unpackbits(np.frombuffer(state.compute_bitmask(), np.uint8), bitorder="little")[:size]
            if state is not None:
                self._note_error(row, state)
            mask[self.end_tokens] = False
            mask[self.end_tokens] = not mask.any()
        return keep_allowed(scores, torch.from_numpy(allowed).to(scores.device))


def accepts(grammar: str, written: bytes) -> bool:
    matcher = matcher_for(grammar)
    return matcher.consume_tokens(list(written)) and matcher.is_accepting()


def completed(grammar: str, written: bytes) -> tuple[str, str] | None:
    """The part of an unfinished output that is kept, and what ends it. None if no end is found.

    A value that is half written is taken back. Only what the schema requires is filled in.
    """
    matcher = matcher_for(grammar)
    written = written[: matcher.validate_tokens(list(written))]
    ends = [0, *(at for at in range(1, len(written) + 1) if _is_after_value(written, at))]
    for most_filled in (0, _MOST_FILLED):
        for end in reversed(ends[-100:]):
            (trial := matcher.deep_copy()).consume_tokens(list(written[:end]))
            if (rest := _filling(trial, written[:end], most_filled)) is not None:
                return written[:end].decode(), rest.decode()
    return None


def _is_after_value(written: bytes, at: int) -> bool:
    return (written[at - 1] in b'"{}[]' or written[at : at + 1] == b",") and not _is_in_text(written[:at])


def _is_in_text(written: bytes) -> bool:
    return written.replace(b"\\\\", b"").replace(b'\\"', b"").count(b'"') % 2 == 1


def _filling(matcher: LLMatcher, written: bytes, most: int) -> bytes | None:
    """Brackets, and up to `most` other bytes. The least used comes first, so that a pattern's loop is left."""
    rest, used = b"", Counter[int]()
    while not matcher.is_accepting():
        bias, in_text = matcher.compute_logit_bias(), _is_in_text(written + rest)
        first = [byte for byte in (b'"' if in_text else _BETWEEN_VALUES) if bias[byte]]
        others = first[:1] or [byte for byte in _IN_A_TEXT if bias[byte]]
        if not others:
            return None
        byte = min(others, key=used.__getitem__)
        used[byte] += in_text or byte not in b"{}]"
        if used.total() > most or not matcher.consume_token(byte):
            return None
        rest += bytes([byte])
    return rest
