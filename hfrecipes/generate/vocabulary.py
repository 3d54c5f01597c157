"""The bytes that each token adds to decoded text."""

import json
import re
from weakref import WeakKeyDictionary

from transformers import PreTrainedTokenizerBase

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_known: WeakKeyDictionary[PreTrainedTokenizerBase, tuple[tuple[int, ...], list[bytes | None]]] = WeakKeyDictionary()


def token_bytes(tokenizer: PreTrainedTokenizerBase) -> list[bytes | None]:
    """For each token id, the bytes that it adds in mid-text, with its leading space; None for a special token.

    A token may hold part of a character. The list is shared between callers, so do not change it.
    """
    version = (len(tokenizer), *tokenizer.all_special_ids)  # Tokens can be added after the first call.
    if tokenizer not in _known or _known[tokenizer][0] != version:
        _known[tokenizer] = version, _read(tokenizer)
    return _known[tokenizer][1]


def _read(tokenizer: PreTrainedTokenizerBase) -> list[bytes | None]:
    vocabulary = tokenizer.get_vocab()
    added = tokenizer.added_tokens_decoder
    special = {*tokenizer.all_special_ids, *(index for index, token in added.items() if token.special)}
    ordinary = {token: index for token, index in vocabulary.items() if index not in special}

    decoder = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None)
    steps = json.dumps(json.loads(decoder.__getstate__())) if decoder else ""
    join = decoder.decode if decoder else tokenizer.convert_tokens_to_string
    alphabet = _byte_level_alphabet() if '"ByteLevel"' in steps else {}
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


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}
