"""English words: their syllables, stress and rhyme, from gruut's lexicon, and which of them a model may choose."""

import gzip
import re
import sqlite3
import unicodedata
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cache, lru_cache

import gruut_lang_en
from lemminflect import config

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


# The words that a model may choose when it writes in a form, and those that tell nothing of whose text they are in.
# The lexicon also lists abbreviations, word fragments and some 80,000 names, and a model that is short of a syllable or
# a rhyme would reach for them. So a word must also be in lemminflect's dictionary, or in the short lists here.


def _listed(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These lean on the word that follows, so a line that ends on one sounds broken off.
_LEANING = _listed(
    """a an the and or nor but if than as because although unless whether while whilst until till lest of to for from
    with at in on into onto unto upon among amongst amid amidst toward towards during despite betwixt ere o'er ne'er
    my thy thine your his her its our their whose which whom who whoever whatever every each such very O oh I he she we
    they I'm I'll I've I'd he's he'll he'd she's she'll she'd it's we're we'll we've we'd you're you'll you've
    you'd they're they'll they've they'd that's there's here's what's who's let's hath doth dost hast shalt shall"""
)
_FUNCTION = _LEANING | _listed(
    """it you me us him them thee thou ye this that these those what some any all no not both none neither another many
    is are was were be been am do does did has have had will would can could may might must should cannot can't don't
    won't didn't doesn't isn't wasn't couldn't wouldn't by so when where then there how why yet against beneath beside
    mine yours hers ours theirs myself thyself yourself himself herself itself ourselves themselves"""
)
FUNCTION_WORDS = frozenset(map(str.lower, _FUNCTION))
_MISSING = _listed(
    """something anything everything someone anyone everyone somebody anybody everybody three four five six seven eight
    nine ten eleven twelve fifteen twenty thirty forty fifty hundred thousand atop eve lo aught empire empires county
    reflection reflections northern gallery destiny scenery sensible trunk dominion cafe website"""
)
# Fragments and abbreviations that both dictionaries list, and slurs, which a rhyme would otherwise drag in.
_UNWANTED = _listed(
    """i ai ais ani chi deb dis dos ex ids ley lon lux meh mil ph qua ref rev rex rho rs sec sic ups non pre pro con
    fag fags faggot faggots gyp nigger niggers dyke dykes chink chinks coon coons spic wop retard retards retarded"""
)
_LONG_WORD = re.compile(r"[^\W\d_]{4,}|\d{4,}")
"""Three letters or digits are too few to name anyone."""
_AMOUNT = re.compile(r"[<>]?[$£€]?\b\d{1,3}\b[%+]?")
_OF_AMOUNTS = _listed("a about above and at below between least less more most of or out over per than to under up")


@dataclass(frozen=True)
class Word:
    """A word as it is written in mid-sentence, with the one pronunciation that decoding relies on."""

    text: str
    way: Pronunciation
    ends_lines: bool
    rhymes: bool


@cache
def _dictionary(part_of_speech: str = "") -> frozenset[str]:
    """Names are in it with their capital."""
    with gzip.open(config.lemma_lu_fn, "rt", encoding="utf-8") as dictionary:
        return frozenset(line.partition(",")[0] for line in dictionary if f",{part_of_speech}" in line)


@cache
def _ordinary_words() -> frozenset[str]:
    return frozenset(word for word in _dictionary() if word.islower()) | FUNCTION_WORDS | _MISSING


def is_ordinary_phrase(text: str) -> bool:
    """As `out of stock`, `Thai`, `B` and `under £20` are. `Ann`, `Bill Baker` and `4 high street` are not."""
    if len(text) == 1 or text in _dictionary("adj,"):
        return True
    rest, amounts = _AMOUNT.subn(" ", text)
    words = [word.lower() for word in re.split(r"[ _/-]+", rest) if word]
    if len(words) > 1 and text.istitle():
        return False
    if amounts > 2 or (amounts and len(set(words) - _OF_AMOUNTS) > 1):  # One may be a unit.
        return False
    return set(words) <= _ordinary_words()


def with_unusual_words_cut(text: str) -> str:
    """Each word or number that is not an ordinary English word, cut into lines of three characters."""

    def cut(match: re.Match[str]) -> str:
        word = match[0]
        if word.lower() in _ordinary_words():
            return word
        return "\n".join(word[at : at + 3] for at in range(0, len(word), 3))

    return _LONG_WORD.sub(cut, text)


def unusual_words(tokens: Iterable[str]) -> list[str]:
    """The words and numbers in these tokens that are no part of an ordinary English word, the longest first."""
    ordinary = " ".join(_ordinary_words())
    words = {word for token in tokens for word in _LONG_WORD.findall(token) if word.lower() not in ordinary}
    return sorted(words, key=lambda word: (-len(word), word))


@cache
def writable_words() -> tuple[Word, ...]:
    """Ordinary words, their possessives and well-known names, in a fixed order."""
    listed, known = entries(), _dictionary()
    ordinary = {text for text in known if text.isalpha() and text.islower() and text in listed} - _UNWANTED
    names = {text for text in known if text.istitle() and len(text) > 2 and text.lower() not in known}
    names = {text for text in names if text.isalpha() and text.lower() not in _UNWANTED}
    possessives = {text + "'s" for text in ordinary}
    by_key = {text.lower(): text for group in (names, possessives, ordinary, _MISSING, _FUNCTION) for text in group}
    found = []
    for key, text in sorted(by_key.items()):
        if key in listed:
            first, *others = pronunciations(key)
            ends_lines = text not in _LEANING and text not in possessives
            # Which of its sounds a reader gives to "wind" or "tear" depends on the sense, so neither is a safe rhyme.
            certain = bool(first.rhyme) and all(other.rhyme == first.rhyme for other in others)
            certain = certain or key in ("me", "thou")  # the lexicon adds the musical note and the unit
            found.append(Word(text, first, ends_lines, ends_lines and certain and text.islower()))
    return tuple(found)
