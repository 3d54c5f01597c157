"""The syllables, stress and rhyme of English words, from gruut's lexicon, with an estimate for the rest."""

import re
import sqlite3
import unicodedata
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cache, lru_cache

import gruut_lang_en

UNSTRESSED, PRIMARY, SECONDARY = 0, 1, 2
WORD = re.compile(r"[^\W_]+(?:['’][^\W_]+)*")

_VOWELS = frozenset("aeiouæɑɔəɚɛɪʊʌ")
_STRESS_MARKS = {"ˈ": PRIMARY, "ˌ": SECONDARY}
_SUFFIXES = {
    "'st": "s t", "est": "ə s t", "eth": "ə θ", "ing": "ɪ ŋ", "ness": "n ə s", "less": "l ə s", "ful": "f ə l",
    "ly": "l i", "er": "ɚ", "'s": "z", "s": "z", "'d": "d", "ed": "d",
}  # fmt: skip
_VOICELESS = frozenset(["p", "t", "k", "f", "θ", "s", "ʃ", "t͡ʃ"])
_SIBILANTS = frozenset(["s", "z", "ʃ", "ʒ", "t͡ʃ", "d͡ʒ"])
_UNITS = (
    "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve",
    "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen",
)  # fmt: skip
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")


@dataclass(frozen=True)
class Pronunciation:
    """One way to say a word."""

    stress: tuple[int, ...]  # one value a syllable
    rhyme: str  # the sounds from the last stressed vowel on; empty when no vowel is stressed

    @property
    def syllables(self) -> int:
        return len(self.stress)


def words(text: str) -> list[str]:
    """The words of a text in lower case. A hyphen separates words, and an apostrophe inside a word does not."""
    return WORD.findall(unicodedata.normalize("NFC", text).lower().replace("’", "'"))


def unknown_words(text: str) -> list[str]:
    """The words of a text whose pronunciation is an estimate, each once and in order."""
    return [word for word in dict.fromkeys(words(text)) if word not in entries()]


@lru_cache(maxsize=1 << 17)
def pronunciations(word: str) -> tuple[Pronunciation, ...]:
    """Every listed pronunciation of a word, or an estimate when there is none."""
    word = word.lower().replace("’", "'")
    listed = entries().get(word) or _derived(word)
    return tuple(dict.fromkeys(map(_parse, listed))) if listed else (_guessed(word),)


def rhymes(first: str, second: str) -> bool:
    """Whether two words differ, and agree from the last stressed vowel on in some pronunciation."""
    shared = {way.rhyme for way in pronunciations(first)} & {way.rhyme for way in pronunciations(second)}
    return words(first) != words(second) and any(shared)


@cache
def entries() -> Mapping[str, list[str]]:
    """Each listed word with its pronunciations, as IPA sounds between spaces."""
    path = gruut_lang_en.get_lang_dir() / "lexicon.db"
    listed: dict[str, list[str]] = {}
    with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as database:
        for word, sounds in database.execute("SELECT word, phonemes FROM word_phonemes ORDER BY pron_order"):
            if not _VOWELS.isdisjoint(sounds):
                listed.setdefault(word, []).append(sounds)
    return listed


def _parse(text: str) -> Pronunciation:
    sounds = text.split()
    stress = {i: _STRESS_MARKS.get(sound[0], UNSTRESSED) for i, sound in enumerate(sounds) if sound[-1] in _VOWELS}
    last = max((i for i, level in stress.items() if level), default=len(sounds))
    return Pronunciation(tuple(stress.values()), " ".join(sound.lstrip("ˈˌ") for sound in sounds[last:]))


def _derived(word: str) -> list[str]:
    """The sounds of a number, or of a listed word under another spelling, a prefix or a suffix."""
    listed = entries()
    if word.isdecimal():
        return [" ".join(listed[name][0] for name in _number_words(word))]
    if respelled := listed.get(_unaccented(word)) or listed.get(word.replace("our", "or")):
        return respelled
    for suffix, added in _SUFFIXES.items():
        stem = word.removesuffix(suffix)
        if stem == word or len(stem) < 3:
            continue
        # "riper" lost an e, "dimmest" doubled a letter and "buriest" changed a y.
        stems = [stem + "e", stem] if suffix[0] in "ei" else [stem, stem + "e"]
        stems += [re.sub(r"(.)\1$", r"\1", stem), re.sub("i$", "y", stem), stem.replace("our", "or")]
        if found := next(filter(None, map(listed.get, stems)), None):
            return [_suffixed(sounds, added) for sounds in found]
    if word.startswith("un") and (found := listed.get(word[2:]) or _derived(word[2:])):
        return [f"ˌʌ n {sounds}" for sounds in found]
    return []


def _suffixed(sounds: str, added: str) -> str:
    last = sounds.split()[-1]
    if (added == "z" and last in _SIBILANTS) or (added == "d" and last in ("t", "d")):
        return f"{sounds} ɪ {added}"
    if last in _VOICELESS:
        added = {"z": "s", "d": "t"}.get(added, added)
    return f"{sounds} {added}"


def _number_words(digits: str) -> list[str]:
    """A number as it is read aloud: four digits as a year, and more than that one by one."""
    if len(digits) > 4:
        return [_UNITS[int(digit)] for digit in digits]
    number = int(digits)
    if number < 20:
        return [_UNITS[number]]
    if number < 100:
        head, rest = [_TENS[number // 10 - 2]], number % 10
    elif number >= 1000 and number % 1000 < 10:
        head, rest = [_UNITS[number // 1000], "thousand"], number % 1000
    else:
        head, rest = _number_words(str(number // 100)), number % 100
        head += ["hundred"] if number < 1000 or rest < 10 else []
    return head + (_number_words(str(rest)) if rest else [])


def _guessed(word: str) -> Pronunciation:
    """Syllables from the vowel letters, stress that fits either beat, and the rhyme of words that end alike."""
    plain = _unaccented(word).replace("'", "")
    silent_e = re.search(r"[aeiouy].*(?:[^aeiouyl]e|[aeiouy]le|[^aeiouytd]ed|[^aeiouyscgxzh]es)$", plain)
    syllables = max(1, len(re.findall("[aeiouy]+", plain)) - bool(silent_e))
    backwards = _backwards()
    for length in range(len(plain), 1, -1):
        ending = plain[::-1][:length]
        alike = backwards[bisect_left(backwards, ending) : bisect_left(backwards, ending + "\uffff")]
        if alike:
            votes = Counter(pronunciations(other[::-1])[0].rhyme for other in sorted(alike, key=len)[:20])
            return Pronunciation((SECONDARY,) * syllables, votes.most_common(1)[0][0])
    return Pronunciation((SECONDARY,) * syllables, "")


def _unaccented(word: str) -> str:
    return "".join(letter for letter in unicodedata.normalize("NFD", word) if not unicodedata.combining(letter))


@cache
def _backwards() -> list[str]:
    return sorted(word[::-1] for word in entries())
