"""Logits processors that guarantee keywords or a verse form, and the search around them."""

from hfrecipes.constraints.ci_processor import CiProcessor
from hfrecipes.constraints.keyword_processor import KeywordProcessor
from hfrecipes.constraints.keywords import Keywords
from hfrecipes.constraints.verse import Verse, measure_form
from hfrecipes.constraints.verse_processor import VerseProcessor
from hfrecipes.constraints.verse_request import VerseRequest

__all__ = ["CiProcessor", "KeywordProcessor", "Keywords", "Verse", "VerseProcessor", "VerseRequest", "measure_form"]
