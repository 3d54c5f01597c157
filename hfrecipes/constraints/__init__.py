"""Logits processors that guarantee keywords or a verse form, and the search around them."""

from hfrecipes.constraints.ci.processor import CiProcessor
from hfrecipes.constraints.keywords.constraint import Keywords
from hfrecipes.constraints.keywords.processor import KeywordProcessor
from hfrecipes.constraints.verse.constraint import Verse, measure_form
from hfrecipes.constraints.verse.processor import VerseProcessor
from hfrecipes.constraints.verse.request import VerseRequest

__all__ = ["CiProcessor", "KeywordProcessor", "Keywords", "Verse", "VerseProcessor", "VerseRequest", "measure_form"]
