"""A constraint on decoding: a state for each output, which every token advances, and the tokens that a state allows."""

import codecs
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Generic, TypeVar

import torch
from torch import Tensor
from transformers import LogitsProcessor, PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from hfrecipes.errors import UserError

State = TypeVar("State")

# For tokens that the form needs and an earlier processor banned: possible, but no bargain for a beam.
_OVERRULED_SCORE = -20.0

MOST_OWED = 3
"""The bytes that an unfinished character can lack."""
_LONGEST_PIECE = 32
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Constraint(LogitsProcessor, ABC, Generic[State]):
    """`starts` has the first state of each row of the batch. The state of a finished output is None."""

    supports_continuous_batching = False
    needs_only_states = False
    """Whether `restrict` does without `step` and takes any of the outputs, so that finished ones may leave."""

    def __init__(self, starts: Sequence[State], end_tokens: Collection[int]) -> None:
        self.starts, self.end_tokens = starts, list(end_tokens)
        self.step = 0
        self._states: dict[tuple[int, bytes], State | None] = {}

    @abstractmethod
    def advance(self, row: int, state: State, token: int) -> State | None:
        """The state after one more token, which is no end token."""

    @abstractmethod
    def restrict(self, rows: Sequence[int], states: Sequence[State | None], scores: Tensor) -> Tensor:
        """The (outputs, vocabulary) scores, less the tokens that each output's state does not allow."""

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not self.starts or len(input_ids) % len(self.starts):
            raise UserError(
                f"{type(self).__name__} was built for {len(self.starts)} rows, and got {len(input_ids)} sequences. "
                "Give it one request for each row of the batch."
            )
        copies = len(input_ids) // len(self.starts)
        rows, sequences = [at // copies for at in range(len(input_ids))], input_ids.cpu().numpy()
        # Beams change places, so a sequence finds its parent by its tokens.
        parents = [(row, ids[:-1].tobytes()) for row, ids in zip(rows, sequences, strict=True)]
        states: list[State | None] = []
        if all(parent in self._states for parent in parents):
            for parent, token in zip(parents, sequences[:, -1].tolist(), strict=True):
                state = self._states[parent]
                states.append(
                    None if state is None or token in self.end_tokens else self.advance(parent[0], state, token)
                )
        if any(state is not None for state in states):
            self.step += 1
        else:  # Nothing is being continued, so this is a new call to `generate`.
            self.step, states = 0, [self.starts[row] for row in rows]
        self._states = {(row, ids.tobytes()): state for row, ids, state in zip(rows, sequences, states, strict=True)}
        return self.restrict(rows, states, scores)


def keep_allowed(scores: torch.Tensor, allowed: torch.Tensor) -> torch.Tensor:
    """Rule out the other tokens. Where every allowed token was banned already, the form wins."""
    kept = torch.where(allowed, scores, -torch.inf)
    stuck = ~(kept.amax(dim=1) > torch.finfo(kept.dtype).min)
    if stuck.any():
        kept[stuck] = torch.where(allowed[stuck], _OVERRULED_SCORE, -torch.inf).to(kept.dtype)
    return kept


def end_tokens(tokenizer: PreTrainedTokenizerBase, eos_token_id: int | Sequence[int] | None) -> list[int]:
    """The given end tokens, or else the tokenizer's."""
    ids = tokenizer.eos_token_id if eos_token_id is None else eos_token_id
    return [] if ids is None else torch.as_tensor(ids).flatten().tolist()


@dataclass(frozen=True)
class Vocabulary:
    """Equal for tokenizers that write alike, so that a run's base and its export share the tables built on it."""

    digest: int
    tokenizer: PreTrainedTokenizerBase = field(compare=False)
    pieces: list[bytes | None] = field(compare=False)
    """For each token, the bytes that it adds in mid-text, which may be part of a character. None for a special one."""

    @cached_property
    def ids(self) -> dict[bytes, int]:
        return {piece: token for token, piece in enumerate(self.pieces) if piece}

    def piece(self, token: int) -> bytes:
        """A model's head may be wider than its vocabulary."""
        return (self.pieces[token] if token < len(self.pieces) else None) or b""

    def fewest_tokens(self, text: str) -> tuple[int, ...] | None:
        """Any shortest spelling, where the tokenizer's own will not do. None if there is none."""
        data = text.encode()
        if data in self.ids:
            return (self.ids[data],)
        best: dict[int, tuple[int, ...]] = {0: ()}
        for end in range(1, len(data) + 1):
            starts = [at for at in range(max(0, end - _LONGEST_PIECE), end) if at in best and data[at:end] in self.ids]
            if starts:
                best[end] = min(((*best[start], self.ids[data[start:end]]) for start in starts), key=len)
        return best.get(len(data))


def vocabulary_of(tokenizer: PreTrainedTokenizerBase) -> Vocabulary:
    return _vocabulary(tokenizer, len(tokenizer), *tokenizer.all_special_ids)  # Tokens can be added between calls.


def token_bytes(tokenizer: PreTrainedTokenizerBase) -> list[bytes | None]:
    """The list is shared between callers, so do not change it."""
    return vocabulary_of(tokenizer).pieces


@lru_cache(maxsize=4)
def _vocabulary(tokenizer: PreTrainedTokenizerBase, *version: int) -> Vocabulary:
    pieces = _read(tokenizer)
    return Vocabulary(hash((tokenizer.clean_up_tokenization_spaces, *pieces)), tokenizer, pieces)


def bytes_owed(data: bytes) -> int:
    """How many its last character lacks. More than `MOST_OWED` where no further bytes could make it UTF-8."""
    try:
        rest = data[codecs.utf_8_decode(data, "strict", False)[1] :]
    except UnicodeDecodeError:
        return MOST_OWED + 1
    if rest[:1] == b"\xed" and rest[1:] >= b"\xa0":  # Python reports a surrogate only once it is complete.
        return MOST_OWED + 1
    return (2 if rest[0] < 0xE0 else 3 if rest[0] < 0xF0 else 4) - len(rest) if rest else 0


def _read(tokenizer: PreTrainedTokenizerBase) -> list[bytes | None]:
    vocabulary = tokenizer.get_vocab()
    added = tokenizer.added_tokens_decoder
    special = {*tokenizer.all_special_ids, *(index for index, token in added.items() if token.special)}
    ordinary = {token: index for token, index in vocabulary.items() if index not in special}

    decoder = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None)
    steps = json.dumps(json.loads(decoder.__getstate__())) if decoder else ""
    join = decoder.decode if decoder else tokenizer.convert_tokens_to_string
    alphabet = {character: byte for byte, character in bytes_to_unicode().items()} if '"ByteLevel"' in steps else {}
    byte_fallback = '"ByteFallback"' in steps or not decoder

    # Decoders treat the first token differently, so each token is decoded after a plain one.
    anchor = "a" if "a" in ordinary else min(ordinary, key=lambda token: (not token.isalpha(), len(token), token))
    skip = len(join([anchor]))
    table: list[bytes | None] = [None] * (max(vocabulary.values()) + 1)
    for token, index in ordinary.items():
        if alphabet and all(character in alphabet for character in token):
            table[index] = bytes(map(alphabet.__getitem__, token))
        elif byte_fallback and (byte := _BYTE_TOKEN.fullmatch(token)):
            table[index] = bytes.fromhex(byte[1])
        else:
            table[index] = join([anchor, token])[skip:].encode()
    return table
