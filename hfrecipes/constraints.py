"""Guarantees for a recipe, and the logits processors that give them with plain `generate`."""

from hfrecipes.generate.keywords.guarantee import Keywords
from hfrecipes.generate.keywords.processor import KeywordProcessor
from hfrecipes.generate.verse.guarantee import Verse, measure_form
from hfrecipes.generate.verse.plan import VerseRequest
from hfrecipes.generate.verse.processor import VerseProcessor
from hfrecipes.language.keywords import Restrictions
from hfrecipes.research.songnet.processor import CiProcessor

__all__ = [
    "CiProcessor",
    "KeywordProcessor",
    "Keywords",
    "Restrictions",
    "Verse",
    "VerseProcessor",
    "VerseRequest",
    "measure_form",
]
