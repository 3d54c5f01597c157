"""What it means for a text to use a keyword and to keep its restrictions, and how keywords are drawn from a text."""

import itertools
import math
import random
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import lemminflect
import rjieba

from hfrecipes.errors import UserError
from hfrecipes.limits import MAX_KEYWORDS, MAX_WORDS

_HAN = "\u3005\u3007\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"
# Thai, Lao, Tibetan, Myanmar, Khmer and kana have no spaces, and Korean joins its particles to the word.
UNSPACED = f"{_HAN}\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\uac00-\ud7af\uff66-\uff9f"
_UNSPACED = re.compile(f"[{UNSPACED}]")
_CHINESE = re.compile(f"[{_HAN}]")
_SPACES = re.compile(r"\s+")
_NUMBER = re.compile(r"\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)*")
_FUNCTION_WORDS = frozenset(
    re.findall(
        r"\w+",
        """about above across after again against all almost along already also although always among and another any
        anyone anything are around away because been before behind being below beneath beside besides between beyond
        both but can cannot could did does doing done down during each either else enough even ever every everyone
        everything few for from had has have having hence her here hers herself him himself his how however inside into
        its itself just least less many may might more most much must myself near neither never next none nor not
        nothing now off often once one only onto other others our ours ourselves out outside over own per perhaps quite
        rather same several shall she should since some someone something still such than that the their theirs them
        themselves then there therefore these they this those though through throughout thus till too toward towards
        under unless until upon very via was were what whatever when where whether which while who whom whose why will
        with within without would yet you your yours yourself""",
    )
)


def tidy(text: str) -> str:
    """Remove the differences that never matter: Unicode composition, kinds of white space, curly apostrophes."""
    return _SPACES.sub(" ", unicodedata.normalize("NFC", text)).replace("’", "'")


@lru_cache(maxsize=65536)
def is_word_character(character: str) -> bool:
    """Whether a character is a letter, digit or accent of a script that puts spaces between words."""
    return unicodedata.category(character)[0] in "LNM" and not _UNSPACED.match(character)


def is_literal(keyword: str, *, exact: bool = False) -> bool:
    """Whether a keyword must appear as written, as names and numbers must."""
    return exact or keyword != keyword.lower() or any(character.isdigit() for character in keyword)


@lru_cache(maxsize=65536)
def forms(keyword: str, *, exact: bool = False) -> tuple[str, ...]:
    """Every spelling that counts as the keyword, its own first. A phrase inflects its first and last words."""
    keyword = tidy(keyword).strip()
    if not keyword:
        return ()
    if is_literal(keyword, exact=exact):
        return (keyword,)
    parts = re.split(r"([^\W\d_]+)", keyword)  # Words fall at the odd indices.
    choices = [_inflections(part) if i % 2 and i in (1, len(parts) - 2) else [part] for i, part in enumerate(parts)]
    return tuple("".join(choice) for choice in itertools.product(*choices))


def _inflections(word: str) -> list[str]:
    if not word.isascii():
        return [word]
    # A word with an entry of its own is not traced to another's: "rising" is no form of "rose".
    if table := lemminflect.getAllInflections(word):
        tables = [table]
    elif lemmas := lemminflect.getAllLemmas(word):
        tables = [lemminflect.getAllInflections(lemma, tag) for tag, found in lemmas.items() for lemma in found]
    elif len(word) > 3 and word not in _FUNCTION_WORDS:  # The rules would make "thing" a form of "the".
        lemma = lemminflect.getAllLemmasOOV(word, "NOUN")["NOUN"][0] if word.endswith("s") else word
        tables = [lemminflect.getAllInflectionsOOV(lemma, tag) for tag in ("NOUN", "VERB")]
    else:
        tables = []
    found = (form for table in tables for group in table.values() for form in group if form.isalpha())
    return list(dict.fromkeys([word, *found]))


def _splits_word(text: str, at: int) -> bool:
    """Whether a cut before `text[at]` falls inside a word, a number such as 3.5, or a negation such as won't."""
    if not 0 < at < len(text):
        return False
    before, after, beyond = text[at - 1], text[at], text[at + 1 : at + 2]
    return (
        (is_word_character(before) and is_word_character(after))
        or (before.isdigit() and after in ".," and beyond.isdigit())
        or (at > 1 and text[at - 2].isdigit() and before in ".," and after.isdigit())
        or (before in "nN" and after == "'" and beyond in ("t", "T"))
    )


def occurrences(text: str, spellings: Sequence[str], start: int = 0) -> Iterator[tuple[int, int]]:
    """The spans from `start` on where one of the spellings stands, character for character, as a whole word."""
    for spelling in spellings:
        at = text.find(spelling, start)
        while at >= 0:
            if not _splits_word(text, at) and not _splits_word(text, at + len(spelling)):
                yield at, at + len(spelling)
            at = text.find(spelling, at + 1)


def position(text: str, keyword: str, *, exact: bool = False) -> float | None:
    """Where the middle of a keyword's first use falls in the text, from 0 to 1; None when it is not used."""
    text = tidy(text if is_literal(keyword, exact=exact) else text.lower()).strip()
    span = min(occurrences(text, forms(keyword, exact=exact)), default=None)
    return None if span is None else sum(span) / 2 / len(text)


def covers(text: str, keyword: str, *, exact: bool = False) -> bool:
    """Whether the text has the keyword as a whole word in any inflection, or as a substring in an unspaced script.

    A keyword with a capital or a digit must appear as written, and `exact` asks that of every keyword.
    """
    return position(text, keyword, exact=exact) is not None


def is_chinese(text: str) -> bool:
    """Whether Chinese characters outnumber the words in Latin letters."""
    return len(_CHINESE.findall(text)) > len(re.findall("[A-Za-z]+", text))


def draw_keywords(text: str, rng: random.Random) -> list[str]:
    """Three to five of the text's content words in random order, and one more for every 25 that it has, up to 16."""
    candidates = content_words(text)
    wanted = min(rng.randint(3, 5) + len(candidates) // 25, 16)
    rng.shuffle(candidates)
    return list(itertools.islice((word for word in candidates if covers(text, word)), wanted))


def content_words(text: str) -> list[str]:
    return list(dict.fromkeys(_chinese_content_words(text) if is_chinese(text) else _spaced_content_words(text)))


def _chinese_content_words(text: str) -> list[str]:
    # Nouns, verbs, adjectives, idioms, set phrases, places and times, in jieba's tags.
    words = [word for word, tag in rjieba.tag(text) if tag[0] in "nvailst" and word.isalnum()]
    longer = [word for word in words if len(word) > 1]
    return longer if len(set(longer)) >= 3 else words


def _spaced_content_words(text: str) -> Iterator[str]:
    """Dictionary forms, as a person would ask for them, and names as they are written."""
    for sentence in re.split(r"[.!?:\n\"“]", text):
        for index, match in enumerate(re.finditer(r"[^\W_]+(?:['-][^\W_]+)*", tidy(sentence))):
            word = match.group().removesuffix("'s")
            lower = word.lower()
            if len(word) < 3 or "'" in word or lower in _FUNCTION_WORDS:
                continue
            lemmas = [lemma for group in lemminflect.getAllLemmas(lower).values() for lemma in group]
            if word != lower and (index > 0 or not lemmas):
                yield word
            elif lemmas and lower not in lemmas and covers(word, lemmas[0]):
                yield lemmas[0]
            else:
                yield lower


def invented_numbers(output: str, source: str) -> list[str]:
    """The numbers written in digits in the output that the source lacks. 1,000 is 1000, and 2.50 is 2.5."""
    given = {number_value(number) for number in numbers_in(source)}
    return list(dict.fromkeys(number for number in numbers_in(output) if number_value(number) not in given))


def numbers_in(text: str) -> list[str]:
    # NFKC reads full-width digits, but would turn the Chinese comma into a thousands separator.
    return _NUMBER.findall(unicodedata.normalize("NFKC", text.replace("，", " ")))


def number_value(number: str) -> str:
    number = number.replace(",", "")
    return (number.rstrip("0").rstrip(".") if number.count(".") == 1 else number).lstrip("0")


_PART = re.compile(rf"[{UNSPACED}]|[^\W_{UNSPACED}]+")
_WORD = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")
_PLAIN_WORD = re.compile(r"[^\W_]")


class Phrases:
    """Finds any of many phrases as whole words, whatever marks stand between their words."""

    def __init__(self, phrases: Iterable[str], *, any_case: bool) -> None:
        self._any_case = any_case
        self._named = {parts: phrase for phrase in phrases if (parts := self._parts(phrase))}
        self._lengths: dict[str, set[int]] = {}
        for parts in self._named:
            self._lengths.setdefault(parts[0], set()).add(len(parts))

    def _parts(self, text: str) -> tuple[str, ...]:
        return tuple(_PART.findall(tidy(text.lower() if self._any_case else text)))

    def __bool__(self) -> bool:
        return bool(self._named)

    def found_in(self, text: str) -> list[str]:
        parts = self._parts(text) if self._named else ()
        runs = (parts[at : at + size] for at, part in enumerate(parts) for size in sorted(self._lengths.get(part, ())))
        return list(dict.fromkeys(self._named[run] for run in runs if run in self._named))


def count_words(text: str) -> tuple[int, int]:
    """Without and with the marks that stand alone. In a script with no spaces, each character is a word."""
    words = [word for word in _WORD.findall(text) if word not in "，。、；：？！"]
    return sum(_PLAIN_WORD.search(word) is not None for word in words), len(words)


def _parse_length(given: str | int | tuple[int, int]) -> tuple[int, int]:
    """The fewest and the most words, from `12`, `8-12` or a pair."""
    text = "-".join(map(str, given)) if isinstance(given, tuple | list) else str(given)
    match = re.fullmatch(r"\s*([0-9]{1,6})(?:\s*[-–]\s*([0-9]{1,6}))?\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]):
        raise UserError(f"--words takes a count such as 12, or a range such as 8-12, and not {text!r}.")
    return int(match[1]), int(match[2] or match[1])


@dataclass(frozen=True)
class Restrictions:
    """Words and phrases to avoid, in any case and inflection, and a length in words: a count, `"8-12"` or a pair."""

    avoid: Sequence[str] = ()
    words: str | int | tuple[int, int] | None = None
    names: Phrases | None = field(default=None, compare=False)
    """Banned as they are, but for those in `own_names`."""
    own_names: frozenset[str] = frozenset()
    numbers_of: str | None = None
    """A text that has every number that may be written."""

    def __post_init__(self) -> None:
        if isinstance(self.avoid, str):
            raise UserError(f"The words to avoid must be a list, not one string. Write [{self.avoid!r}].")
        if len(self.avoid) > MAX_KEYWORDS:
            raise UserError(f"There are {len(self.avoid):,} words to avoid, and the limit is {MAX_KEYWORDS}.")
        if self.length[0] > MAX_WORDS:
            raise UserError(f"--words asks for {self.length[0]:,} or more, and the limit is {MAX_WORDS:,}.")

    @cached_property
    def length(self) -> tuple[int, float]:
        """The fewest and the most words."""
        return (0, math.inf) if self.words is None else _parse_length(self.words)

    def __bool__(self) -> bool:
        return bool(self.avoid or self.words or self.names or self.numbers_of is not None)

    @cached_property
    def _avoided(self) -> Phrases:
        return Phrases((form for word in self.avoid for form in forms(word.lower())), any_case=True)

    def banned_in(self, text: str) -> list[str]:
        names = [name for name in self.names.found_in(text) if name not in self.own_names] if self.names else []
        numbers = [] if self.numbers_of is None else invented_numbers(text, self.numbers_of)
        return self._avoided.found_in(text) + names + numbers

    def faults(self, text: str) -> list[str]:
        found = [f"'{word}' is banned" for word in self.banned_in(text)]
        if self.words:
            fewest, most = count_words(text)
            min_words, max_words = self.length
            if fewest < min_words:
                found.append(f"it has {fewest} words, and needs {min_words}")
            if most > max_words:
                found.append(f"it has {most} words, and may have {max_words}")
        return found
