"""Holds decoding to a JSON Schema through llguidance. Copied fields can only be stretches of the input text."""

import itertools
import json
import re
import string
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from hfrecipes.compute.batch import top_k
from hfrecipes.errors import UserError
from hfrecipes.generate.constraint import Constraint, keep_allowed, token_bytes
from hfrecipes.language.pieces import pieces_of
from hfrecipes.language.schemas import REMARKS, Schema, alternatives, byte_tokenizer, fault, inside, with_real_dates

_SPACING = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_LAID_OUT = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "minItems", "maxItems"},
}
_PIECES_OF_A_PATTERN = 24
"""The longest copy that is tried against a pattern or a length."""
_LIMITS = LLParserLimits(
    max_items_in_row=1_000_000,
    initial_lexer_fuel=1_000_000_000,
    step_lexer_fuel=1_000_000_000,
    step_max_items=10_000_000,
    max_lexer_states=2_000_000,
    max_grammar_size=10_000_000,
    verbose_errors=False,
)
"""llguidance's own are for a server that takes anyone's grammar, and a copy from a few pages of text passes them."""

_TEXT = re.compile(rb'"(?:[^"\\]|\\.)*"')
_MOST_FILLED = 20_000
"""Bytes."""
_IN_A_TEXT = b'"' + (string.digits + string.ascii_letters + string.punctuation + " ").encode() + bytes(range(128, 256))
_BETWEEN_VALUES = b'}],"n0f[{'
_tokenizers: WeakKeyDictionary[PreTrainedTokenizerBase, LLTokenizer] = WeakKeyDictionary()


def matcher_for(grammar: str, tokenizer: LLTokenizer | None = None) -> LLMatcher:
    """It raises nothing: past a limit, or after a token that the grammar lacks, it has `get_error`."""
    return LLMatcher(tokenizer or byte_tokenizer(), grammar, log_level=0, limits=_LIMITS)


def check_schema(schema: Schema, name: str) -> None:
    if error := LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(dict(schema))):
        raise UserError(f"Decoding cannot be held to {name}: {error.strip()}. Leave that out of it.")


def grammar_for(schema: Schema, copied: Collection[str], text: str) -> str | None:
    """None if a required field must be copied, and nothing in the text can be it."""
    rules = _Rules(copied, text)
    if (start := rules.value(schema, "")) is None:
        return None
    # Without forcing, any tokens may spell a fixed part. SentencePiece puts a space before the first.
    return "\n".join(['%llguidance {"no_forcing": true}', f'start: " "? {start}', *rules.lines, ""])


class _Rules:
    """Objects and lists are laid out here, and llguidance compiles the values that are not copied."""

    def __init__(self, copied: Collection[str], text: str) -> None:
        self._copied, self._pieces, self._is_blank = copied, pieces_of(text), not text.strip()
        self.lines: list[str] = []
        if copied and not self._is_blank:
            chunks = [json.dumps(piece, ensure_ascii=False)[1:-1] for piece in self._pieces]
            self.lines.append(f"STRETCH: %regex {json.dumps({'substring_chunks': chunks})}")
            self.lines.append(r'COPY: "\"" (STRETCH & /(?s)\S(.*\S)?/) "\""')

    def _rule(self, body: str) -> str:
        self.lines.append(f"r{len(self.lines)}: {body}")
        return f"r{len(self.lines) - 1}"

    def _compiled(self, schema: Schema) -> str:
        return self._rule(f"%json {json.dumps(with_real_dates({**schema, 'x-guidance': _SPACING}))}")

    def value(self, schema: Schema | bool, path: str, *, required: bool = False) -> str | None:
        if isinstance(schema, bool):
            return self._compiled({}) if schema else None
        choices = [rule for each in alternatives(schema) if (rule := self._one(each, path))]
        if not choices and required and not fault("", schema):
            return '"\\"\\""'  # An empty text invents nothing.
        return self._rule(" | ".join(choices)) if choices else None

    def _one(self, schema: Schema, path: str) -> str | None:
        kind = schema.get("type") or ("object" if "properties" in schema else "")
        if kind in ("string", "") and path in self._copied and not schema.keys() & {"enum", "const"}:
            return self._copy(schema)
        if not schema.keys() & {"properties", "items"} or kind not in _LAID_OUT:
            return self._compiled(schema)
        if others := schema.keys() - _LAID_OUT["object"] - _LAID_OUT["array"] - REMARKS - {"format"}:
            if any(not path or name == path or name.startswith(f"{path}.") for name in self._copied):
                raise UserError(f"The schema's {min(others)} cannot be kept around a copied field. Leave it out.")
            return self._compiled(schema)
        return self._object(schema, path) if kind == "object" else self._array(schema, path)

    def _copy(self, schema: Schema) -> str | None:
        if self._is_blank:
            return None
        if schema.keys() <= REMARKS:
            return "COPY"
        pieces = self._pieces
        runs = (itertools.accumulate(pieces[at : at + _PIECES_OF_A_PATTERN]) for at in range(len(pieces)))
        fits = matcher_for(LLMatcher.grammar_from_json_schema(with_real_dates({**schema, "type": "string"})))
        quoted = (json.dumps(each, ensure_ascii=False) for each in set(itertools.chain(*runs)) if each == each.strip())
        found = [each for each in quoted if fits.validate_tokens(list(each.encode())) == len(each.encode())]
        if not found:
            return None
        # In capitals it is one token of the grammar, where a rule would give the parser an item for each copy.
        self.lines.append(f"COPY{len(self.lines)}: {' | '.join(map(_literal, sorted(found)))}")
        return f"COPY{len(self.lines) - 1}"

    def _object(self, schema: Schema, path: str) -> str | None:
        """From the last field back: what may come first, and what may follow another."""
        needed, first, following = schema.get("required", ()), '""', '""'
        for key, own in reversed(
            {**schema["properties"], **{key: schema["properties"].get(key, True) for key in needed}}.items()
        ):
            if (value := self.value(own, inside(path, key), required=key in needed)) is None:
                if key in needed:
                    return None
                continue
            member = f"{_literal(json.dumps(key, ensure_ascii=False) + ': ')} {value} {following}"
            first = self._rule(member + ("" if key in needed else f" | {first}"))
            following = self._rule(f'", " {member}' + ("" if key in needed else f" | {following}"))
        return self._rule(rf"/\{{ ?/ {first} / ?\}}/")

    def _array(self, schema: Schema, path: str) -> str | None:
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if most == 0 or (item := self.value(schema["items"], path)) is None:
            return None if least else '"[]"'
        more = "" if most == 1 else f'(", " {item}){{{max(0, least - 1)},{"" if most is None else most - 1}}}'
        return self._rule(f'"[" ({item} {more}){"" if least else "?"} "]"')


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=True)


class _Vocabulary:
    """What llguidance asks of a tokenizer. A special token's bytes start with 0xFF, which no text has."""

    bos_token_id = None

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        spelled = [*token_bytes(tokenizer), None]
        self.tokens = [each or b"\xff<%d>" % at for at, each in enumerate(spelled)]
        self.eos_token_id = len(spelled) - 1

    def __call__(self, text: object) -> list[int]:
        return []  # It is asked only for forced tokens, which the grammar switches off.


class _State(NamedTuple):
    matcher: LLMatcher
    written: bytes = b""


class GrammarConstraint(Constraint[_State]):
    """A grammar for each row. Where the vocabulary cannot go on, the output ends, for `completed` to finish."""

    needs_only_states = True

    def __init__(self, tokenizer: PreTrainedTokenizerBase, grammars: Sequence[str], ends: Collection[int]) -> None:
        if tokenizer not in _tokenizers:
            _tokenizers[tokenizer] = LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer)))
        self._size, self._spelled = _tokenizers[tokenizer].eos_token, token_bytes(tokenizer)
        super().__init__([_State(matcher_for(each, _tokenizers[tokenizer])) for each in grammars], ends)
        self._overruled: list[set[bytes]] = [set() for _ in grammars]
        self.errors: dict[int, str] = {}
        """llguidance's, by row. Such a row's output ends early."""

    def advance(self, row: int, state: _State, token: int) -> _State | None:
        following = state.matcher.deep_copy()  # Beams and samples share their past.
        # A beam that is out of the race may take any token, which is no error.
        is_allowed = token < self._size and following.validate_tokens([token]) and following.consume_token(token)
        self._note_error(row, following)
        return _State(following, state.written + (self._spelled[token] or b"")) if is_allowed else None

    def _note_error(self, row: int, matcher: LLMatcher) -> None:
        if matcher.is_error() and matcher.stop_reason() != "NoExtensionBias":
            self.errors.setdefault(row, matcher.get_error().partition("\n")[0][:200])

    def restrict(self, rows: Sequence[int], states: Sequence[_State | None], scores: Tensor) -> Tensor:
        allowed, size = np.zeros(scores.shape, bool), min(self._size, scores.shape[1])
        likeliest = top_k(scores, 1)[1][:, 0].tolist()
        for row, mask, state, wanted in zip(rows, allowed, states, likeliest, strict=True):
            if state and not state.matcher.is_stopped():
                bits = np.frombuffer(state.matcher.compute_bitmask(), np.uint8)
                mask[:size] = np.unpackbits(bits, bitorder="little")[:size]
            if state:
                self._note_error(row, state.matcher)
            mask[self.end_tokens] = False
            mask[self.end_tokens] = not mask.any()
            if state and not mask[wanted]:
                self._overruled[row].add(state.written)
        return keep_allowed(scores, torch.from_numpy(allowed).to(scores.device))

    def forced(self, row: int, generated: bytes) -> list[str]:
        """The quoted texts of an output within which the grammar ruled out the likeliest token."""
        places = [len(written) for written in self._overruled[row] if generated.startswith(written)]
        texts = (each for each in _TEXT.finditer(generated) if any(each.start() < at < each.end() for at in places))
        return [each[0].decode(errors="replace") for each in texts]


def accepts(grammar: str, generated: bytes) -> bool:
    matcher = matcher_for(grammar)
    return matcher.consume_tokens(list(generated)) and matcher.is_accepting()


def completed(grammar: str, generated: bytes) -> tuple[str, str] | None:
    """The part of an unfinished output that is kept, and what ends it. None if no end is found.

    A value that is half written is taken back. Only what the schema requires is filled in.
    """
    matcher = matcher_for(grammar)
    generated = generated[: matcher.validate_tokens(list(generated))]
    ends = [0, *(at for at in range(1, len(generated) + 1) if _is_after_value(generated, at))]
    for most_filled in (0, _MOST_FILLED):
        for end in reversed(ends[-100:]):
            (trial := matcher.deep_copy()).consume_tokens(list(generated[:end]))
            if (rest := _filling(trial, generated[:end], most_filled)) is not None:
                return generated[:end].decode(), rest.decode()
    return None


def _is_after_value(generated: bytes, at: int) -> bool:
    return (generated[at - 1] in b'"{}[]' or generated[at : at + 1] == b",") and not _is_in_text(generated[:at])


def _is_in_text(generated: bytes) -> bool:
    return generated.replace(b"\\\\", b"").replace(b'\\"', b"").count(b'"') % 2 == 1


def _filling(matcher: LLMatcher, generated: bytes, most: int) -> bytes | None:
    """Brackets, and up to `most` other bytes. The least used comes first, so that a pattern's loop is left."""
    rest, used = b"", Counter[int]()
    while not matcher.is_accepting():
        bias, in_text = matcher.compute_logit_bias(), _is_in_text(generated + rest)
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
