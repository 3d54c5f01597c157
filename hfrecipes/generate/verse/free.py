"""The cursor of free verse: after the start any text will do, and only the lines are counted."""

import codecs
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from hfrecipes.errors import UserError
from hfrecipes.generate.verse.request import Outline
from hfrecipes.generate.verse.spelling import Spelling, VerseSpeller
from hfrecipes.language.lexicon import words

_LETTER = re.compile(r"[^\W_]")
# Control characters, and what some programs take for a line break, would make the line count a matter of opinion.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f\x85\u2028\u2029]")
_WIND_DOWN = 3  # words' worth of tokens in which a line that has run out of room may finish its last word


class _LineTokens:
    """The vocabulary by what a token does to the line count. One that both writes and breaks a line is never used."""

    def __init__(self, speller: VerseSpeller) -> None:
        texts = [piece.decode(errors="replace") if piece else "\0" for piece in speller.pieces]
        usable = np.array([not _CONTROL.search(text) and "\ufffd" not in text for text in texts])
        self._fragments = {token: speller.pieces[token] or b"" for token, text in enumerate(texts) if "\ufffd" in text}
        self._fitting: dict[bytes, np.ndarray] = {}
        letter = np.array([bool(_LETTER.search(text)) for text in texts])
        newline = np.array([("\n" in text) for text in texts])
        spaced = np.array([text[0].isspace() for text in texts])
        apart = np.array([not (text[0].isalnum() or text[0] in "'’") for text in texts])
        # Keyed by whether the token must not join the word before it.
        self.inline = {False: np.flatnonzero(usable & ~newline), True: np.flatnonzero(usable & ~newline & apart)}
        self.words = np.flatnonzero(usable & ~newline & letter)
        self.unspaced = np.flatnonzero(usable & ~newline & ~spaced)
        self.breaks = np.flatnonzero(usable & newline & ~letter & apart)
        self.wind_down = _WIND_DOWN * (1 if (usable & letter & spaced).any() else 4)

    def fragments(self, pending: bytes) -> np.ndarray:
        """Tokens that validly begin or continue a character. Some decoders lose a newline beside a bad byte."""
        if pending not in self._fitting:
            found = []
            for token, piece in self._fragments.items():
                decoder = codecs.getincrementaldecoder("utf-8")()
                with suppress(UnicodeDecodeError):
                    text = decoder.decode(pending + piece)
                    surrogate = re.search(b"\xed[\xa0-\xbf]", pending + piece)
                    overruns = pending and max(piece) >= 0xC0
                    if not (surrogate or overruns or "\n" in text or _CONTROL.search(text)):
                        found.append(token)
            self._fitting[pending] = np.array(found, dtype=int)
        return self._fitting[pending]


_kinds = lru_cache(maxsize=4)(_LineTokens)


@dataclass(frozen=True)
class FreeCursor:
    """Paces a counted poem so that every line has room. An uncounted one runs until the model ends it."""

    speller: VerseSpeller
    count: int | None
    forced: Spelling  # what remains of the start
    left: int  # tokens, not counting the end token
    line: int = 0
    text: bytes = b""  # since the last line with a word was finished
    spent: int = 0  # tokens in that text
    just_forced: bool = False

    @classmethod
    def begin(cls, speller: VerseSpeller, asked: Outline, left: int) -> "FreeCursor":
        count = asked.form.line_count
        if count != 1:
            speller.spell("\n")
        if not len(_kinds(speller).words):
            raise UserError("The model's tokenizer cannot write words. Use another model.")
        closed = bool(asked.lines) and not asked.unfinished
        return cls(speller, count, speller.spell(asked.fixed_text + "\n" if closed else asked.fixed_text), left)

    @property
    def need(self) -> int:
        """The start, then a word for each line and a break between lines."""
        cursor = self
        for token in self.forced:
            cursor = cursor.after(token)
        return len(self.forced) + (not cursor._has_word) + 2 * cursor._later_lines

    @property
    def _has_word(self) -> bool:
        return bool(words(self.text.decode(errors="replace")))

    @property
    def _pending(self) -> bytes:
        """The bytes of a character that is not complete yet."""
        return self.text[codecs.utf_8_decode(self.text, "replace", False)[1] :]

    @property
    def _later_lines(self) -> int:
        return self.count - self.line - 1 if self.count else 0

    @property
    def may_end(self) -> bool:
        if self.forced or self._pending:
            return False
        return self._has_word and not self._later_lines if self.count else self._has_word or self.line > 0

    def allowed(self) -> list[np.ndarray]:
        kinds = _kinds(self.speller)
        if self.forced:
            return [np.array(self.forced[:1])]
        if self._pending:
            return [kinds.fragments(self._pending)]
        apart = self.just_forced and self.text.decode(errors="replace")[-1:].isalnum()
        spare = self.left - 2 * self._later_lines
        # A character can take four tokens.
        inline = [kinds.inline[apart], *([kinds.fragments(b"")] if spare > 4 and not apart else [])]
        if not self.count:
            return [*inline, kinds.breaks]
        if not self._has_word:
            if spare <= kinds.wind_down or len(self.text) > 8:  # more than a stanza break and an indent
                return [kinds.words]
            return [*inline, *([] if self.text else [kinds.breaks])]
        breaks = [kinds.breaks] if self._later_lines else []
        if spare <= 0:
            return breaks
        # A line may run on until it is twice as long as the later ones could be.
        crowded = self.spent * self._later_lines > 2 * self.left
        if (crowded or spare <= kinds.wind_down) and not apart:
            return [kinds.unspaced, *breaks]
        return [*inline, *breaks]

    def after(self, token: int) -> "FreeCursor":
        piece = self.speller.pieces[token] if token < len(self.speller.pieces) else None
        line, text = self.line, self.text
        for part in (piece or b"").splitlines(keepends=True):
            text += part
            if part.endswith(b"\n") and words(text.decode(errors="replace")):
                line, text = line + 1, b""
        spent = self.spent + 1 if line == self.line else 0
        return FreeCursor(
            self.speller, self.count, self.forced[1:], self.left - 1, line, text, spent, bool(self.forced)
        )
