"""The writable words as one tokenizer spells them, in arrays that decoding can filter at once.

Each way to write a word has one spelling, the tokenizer's own. So a word's cost in tokens is known before it is begun,
and the model never sees a split that it was not trained on.
"""

from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from itertools import accumulate
from math import inf

import numpy as np

from hfrecipes.errors import UserError
from hfrecipes.generate.constraint import Vocabulary
from hfrecipes.language.forms import Beats
from hfrecipes.language.lexicon import SECONDARY, writable_words

Spelling = tuple[int, ...]
_CHUNK = 500  # words encoded in one call, which is several times faster than a batch of single words
_COMMON = 0.3  # about 12,000 words, which in most tokenizers are one token each


class Diction:
    """The sound of each writable word, by the word's number."""

    def __init__(self) -> None:
        found = writable_words()
        self.texts = [word.text for word in found]
        self.numbers = {text.lower(): number for number, text in enumerate(self.texts)}
        sounds = sorted({word.way.rhyme for word in found if word.rhymes})
        self.rhyme_classes = {sound: number for number, sound in enumerate(sounds)}
        self.rhyme_class = np.array([self.rhyme_classes[word.way.rhyme] if word.rhymes else -1 for word in found])
        self.ends_lines = np.array([word.ends_lines for word in found])
        self.syllables = np.array([word.way.syllables for word in found])


diction = cache(Diction)


@cache
def on_the_beats(beats: Beats) -> np.ndarray:
    """Which words keep these beats. Stricter than the check: no unstressed syllable takes one, so any ear agrees."""
    stresses = (word.way.stress for word in writable_words())
    return np.array(
        [len(each) == 1 or all(level in (beats.at(i), SECONDARY) for i, level in enumerate(each)) for each in stresses]
    )


class WordTable:
    """Spelled words, called entries, sorted so that those with the same first tokens lie together."""

    def __init__(self, spelled: Sequence[tuple[Spelling, int]], vocabulary_size: int) -> None:
        spelled = sorted(set(spelled))
        self.vocabulary_size = vocabulary_size
        self.word = np.array([word for _, word in spelled])
        self.cost = np.array([len(spelling) for spelling, _ in spelled])
        self.longest = int(self.cost.max())
        padded = [spelling + (-1,) * (self.longest + 1 - len(spelling)) for spelling, _ in spelled]
        self.tokens = np.ascontiguousarray(np.array(padded).T)  # [depth, entries]
        # The entry that an entry's first token spells alone (" the" in " the|saurus"), or else the entry itself.
        first = np.searchsorted(self.tokens[0], self.tokens[0])
        self.head = np.where(self.cost[first] == 1, first, np.arange(len(spelled)))
        # [words, 2]: the tokens that are a whole word, in lower case and capitalised; -1 where there is none.
        self.whole_tokens = np.full((len(diction().texts), 2), -1)
        for spelling, word in spelled:
            if len(spelling) == 1:
                self.whole_tokens[word, int(self.whole_tokens[word, 0] >= 0)] = spelling[0]


class VerseSpeller:
    """Turns text into the tokens that add exactly that text to a poem."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary

    def spell(self, text: str) -> Spelling:
        """The tokens of a text, or a UserError that names what the tokenizer lacks."""
        (spelling,) = self._spell_all([text])
        if spelling is None:
            missing = next((letter for letter in text if not self.can_spell(letter)), text)
            raise UserError(f"The model's tokenizer cannot write {missing!r}. Use another model or another text.")
        return spelling

    def can_spell(self, text: str) -> bool:
        return self.vocabulary.fewest_tokens(text) is not None

    @cached_property
    def _plain(self) -> list[Spelling | None]:
        spellings = self._spell_all([" " + text for text in diction().texts])
        if not any(spellings):
            raise UserError("The model's tokenizer cannot write English words. Use another model.")
        return spellings

    @cached_property
    def rarity(self) -> np.ndarray:
        """Each word's rank from 0 to 1. Tokenizers give frequent words the fewest tokens and the lowest ids."""
        keys = [(len(spelling), max(spelling)) if spelling else (inf, 0) for spelling in self._plain]
        return np.argsort(sorted(range(len(keys)), key=keys.__getitem__)) / len(keys)

    @cached_property
    def common(self) -> np.ndarray:
        return self.rarity < _COMMON

    @cached_property
    def spaced(self) -> WordTable:
        """Words after a space. One that the tokenizer knows whole with a capital may have one."""
        spelled = [(spelling, word) for word, spelling in enumerate(self._plain) if spelling]
        for word, text in enumerate(diction().texts):
            piece = f" {_capitalised(text)}".encode()
            if piece in self.vocabulary.ids:
                spelled.append(((self.vocabulary.ids[piece],), word))
        return WordTable(spelled, len(self.vocabulary.pieces))

    @cached_property
    def unspaced(self) -> WordTable:
        """Words that open a line or follow a quotation mark: any with a capital, and the common ones without."""
        texts = diction().texts
        casings = [(_capitalised(text), word) for word, text in enumerate(texts)]
        casings += [(text, word) for word, text in enumerate(texts) if self.common[word]]
        spellings = self._spell_all([text for text, _ in casings])
        spelled = [(spelling, word) for spelling, (_, word) in zip(spellings, casings, strict=True) if spelling]
        return WordTable(spelled, len(self.vocabulary.pieces))

    def _spell_all(self, texts: Sequence[str]) -> list[Spelling | None]:
        split = [text for text in texts if text and text.encode() not in self.vocabulary.ids]
        found: dict[str, Spelling] = {}
        for first in range(0, len(split), _CHUNK):
            found |= self._encode(split[first : first + _CHUNK])
        return [found.get(text) or self.vocabulary.fewest_tokens(text) for text in texts]

    def _encode(self, texts: Sequence[str]) -> dict[str, Spelling]:
        """The tokenizer's own spellings, where they are exact; normalising or an unknown token can prevent that."""
        # Tokenizers treat the start of a text differently, so each follows something that it cannot join.
        parts = ["\n" + text if text[0].isalnum() else text for text in texts]
        ids = self.vocabulary.tokenizer("a" + "".join(parts), add_special_tokens=False, verbose=False)["input_ids"]
        pieces = [self.vocabulary.piece(token) for token in ids]
        starts = {offset: index for index, offset in enumerate(accumulate(map(len, pieces), initial=0))}
        found, end = {}, max(starts)
        for text, part in zip(reversed(texts), reversed(parts), strict=True):
            span = slice(starts.get(end - len(text.encode()), 0), starts.get(end, 0))
            if all(pieces[span]) and b"".join(pieces[span]) == text.encode():
                found[text] = tuple(ids[span])
            end -= len(part.encode())
        return found


def _capitalised(text: str) -> str:
    return text[0].upper() + text[1:]


speller = lru_cache(maxsize=4)(VerseSpeller)
"""Its tables take seconds to build."""
