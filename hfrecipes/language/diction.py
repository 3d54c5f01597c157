"""The words that a model may choose when it writes in a form, and those that tell nothing of whose text they are in.

The lexicon also lists abbreviations, word fragments and some 80,000 names, and a model that is short of a syllable or a
rhyme would reach for them. So a word must also be in lemminflect's dictionary, or in the short lists here.
"""

import gzip
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from lemminflect import config

from hfrecipes.language.lexicon import Pronunciation, entries, pronunciations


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


@dataclass(frozen=True)
class Word:
    """A word as it is written in mid-sentence, with the one pronunciation that decoding relies on."""

    text: str
    way: Pronunciation
    ends_lines: bool
    rhymes: bool


@cache
def _dictionary() -> frozenset[str]:
    """Names are in it with their capital."""
    with gzip.open(config.lemma_lu_fn, "rt", encoding="utf-8") as dictionary:
        return frozenset(line.partition(",")[0] for line in dictionary)


@cache
def _ordinary_words() -> frozenset[str]:
    return frozenset(word for word in _dictionary() if word.islower()) | FUNCTION_WORDS | _MISSING


def is_ordinary_phrase(text: str) -> bool:
    """As `out of stock`, `Urgent` and `B` are. `Ann`, `Bill Baker`, `4 high street` and `bill@shop` are not."""
    words = re.split(r"[ _/-]+", text)
    if len(words) > 1 and text.istitle():
        return False
    return len(text) == 1 or all(word.lower() in _ordinary_words() for word in words)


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
