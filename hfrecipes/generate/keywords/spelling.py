"""The token sequences that write a keyword."""

from dataclasses import dataclass
from itertools import accumulate
from weakref import WeakKeyDictionary

from transformers import PreTrainedTokenizerBase

from hfrecipes.generate.vocabulary import token_bytes
from hfrecipes.language.keywords import covers, forms, is_literal, is_word_character

# What parts a keyword from the word before it. The marks serve vocabularies built from text without spaces.
_SEPARATORS = " ，、；;\n"
_REMEMBERED_KEYWORDS = 4096


@dataclass(frozen=True, eq=False, slots=True)
class Spelling:
    """One form of a keyword, as tokens."""

    tokens: tuple[int, ...]
    shares: tuple[float, ...]  # How much of the form is written after each token.
    anywhere: bool  # False when it has no separator of its own, and so cannot follow a word.
    plain: bool  # The keyword as it was given, not inflected or capitalised.


class Speller:
    """Spells keywords in one vocabulary, and remembers the recent ones."""

    def __init__(self, pieces: list[bytes | None]) -> None:
        self.pieces = pieces
        self._ids = {piece: token for token, piece in enumerate(pieces) if piece}
        self._spelled: dict[tuple[str, bool], list[Spelling]] = {}

    def spell(self, tokenizer: PreTrainedTokenizerBase, keyword: str, exact: bool) -> list[Spelling]:
        if (keyword, exact) not in self._spelled:
            if len(self._spelled) >= _REMEMBERED_KEYWORDS:
                self._spelled.clear()
            # Decoding can tidy spaces away, so a spelling is trusted only once it has been read back.
            self._spelled[keyword, exact] = [
                spelling
                for spelling in self._candidates(tokenizer, keyword, exact)
                if keyword.isalnum() or covers(tokenizer.decode(list(spelling.tokens)), keyword, exact=exact)
            ]
        return self._spelled[keyword, exact]

    def _candidates(self, tokenizer: PreTrainedTokenizerBase, keyword: str, exact: bool) -> list[Spelling]:
        """The tokenizer's own spellings, which are the ones that the model has learned, and else any that exists."""
        texts = list(forms(keyword, exact=exact))
        plain = texts[0]
        if not is_literal(keyword, exact=exact):
            texts += [text.capitalize() for text in texts if text.capitalize().lower() == text]
        # Tokenizers differ in whether they add a space to a text, so each form is encoded in three settings.
        settings = [(text, before + text) for text in dict.fromkeys(texts) for before in ("", " ", "\n")]
        encoded = tokenizer([setting for _, setting in settings], add_special_tokens=False)["input_ids"]
        found: dict[tuple[int, ...], Spelling] = {}
        for (text, _), ids in zip(settings, encoded, strict=True):
            for start in range(min(3, len(ids))):
                tokens = tuple(ids[start:])
                written = b"".join(self.pieces[token] or b"\xff" for token in tokens)
                if tokens not in found and written in (text.encode(), b" " + text.encode()):
                    anywhere = written.startswith(b" ") or _is_unspaced(text)
                    found[tokens] = self._spelling(tokens, anywhere, text == plain)
        if not any(spelling.anywhere and spelling.plain for spelling in found.values()):
            separators = ["", *_SEPARATORS] if _is_unspaced(plain) else _SEPARATORS
            cuts = (self._fewest_tokens((separator + plain).encode()) for separator in separators)
            if tokens := next(filter(None, cuts), ()):
                found[tokens] = self._spelling(tokens, anywhere=True, plain=True)
        return list(found.values())

    def _spelling(self, tokens: tuple[int, ...], anywhere: bool, plain: bool) -> Spelling:
        written = list(accumulate(len(self.pieces[token] or b"") for token in tokens))
        return Spelling(tokens, tuple(length / written[-1] for length in written), anywhere, plain)

    def _fewest_tokens(self, text: bytes) -> tuple[int, ...]:
        best: dict[int, tuple[int, ...]] = {0: ()}
        for end in range(1, len(text) + 1):
            ways = [(*tokens, self._ids[text[at:end]]) for at, tokens in best.items() if text[at:end] in self._ids]
            if ways:
                best[end] = min(ways, key=len)
        return best.get(len(text), ())


def _is_unspaced(text: str) -> bool:
    return text[0].isalnum() and not is_word_character(text[0])


_spellers: WeakKeyDictionary[PreTrainedTokenizerBase, Speller] = WeakKeyDictionary()


def spellings(tokenizer: PreTrainedTokenizerBase, keyword: str, *, exact: bool = False) -> list[Spelling]:
    """The ways to write a keyword. It can be guaranteed only if one of them can go `anywhere`."""
    pieces = token_bytes(tokenizer)
    if tokenizer not in _spellers or _spellers[tokenizer].pieces is not pieces:
        _spellers[tokenizer] = Speller(pieces)
    return _spellers[tokenizer].spell(tokenizer, keyword, exact)
