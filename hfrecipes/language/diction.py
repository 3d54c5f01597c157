"""The words that a model may choose when it writes in a form.

The lexicon also lists abbreviations, word fragments and some 80,000 names, and a model that is short of a syllable or a
rhyme would reach for them. So a word must also be in lemminflect's dictionary, or in the short lists here.
"""

import gzip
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


@dataclass(frozen=True)
class Word:
    """A word as it is written in mid-sentence, with the one pronunciation that decoding relies on."""

    text: str
    way: Pronunciation
    ends_lines: bool
    rhymes: bool


@cache
def writable_words() -> tuple[Word, ...]:
    """Ordinary words, their possessives and well-known names, in a fixed order."""
    listed = entries()
    with gzip.open(config.lemma_lu_fn, "rt", encoding="utf-8") as dictionary:
        known = {line.partition(",")[0] for line in dictionary}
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
