"""What a model learns to predict, and how it is then used."""

import hfrecipes.research.reformer  # noqa: F401 - It has no objective of its own.
from hfrecipes.generate.predictor import Prediction
from hfrecipes.research.electra.task import ReplacedTokens
from hfrecipes.research.sentences.task import Coherence, NextSentence
from hfrecipes.research.songnet.task import RigidFormat
from hfrecipes.tasks.causal import CausalLM
from hfrecipes.tasks.chat import Chat
from hfrecipes.tasks.classify import Classify
from hfrecipes.tasks.embed import Embed
from hfrecipes.tasks.example import Encoded
from hfrecipes.tasks.extract import Extract
from hfrecipes.tasks.masked import MaskedLM
from hfrecipes.tasks.objective import Objective
from hfrecipes.tasks.prefer import Prefer
from hfrecipes.tasks.table_to_text import TableToText
from hfrecipes.tasks.tag import Tag
from hfrecipes.tasks.text_to_text import TextToText

__all__ = [
    "CausalLM",
    "Chat",
    "Classify",
    "Coherence",
    "Embed",
    "Encoded",
    "Extract",
    "MaskedLM",
    "NextSentence",
    "Objective",
    "Prediction",
    "Prefer",
    "ReplacedTokens",
    "RigidFormat",
    "TableToText",
    "Tag",
    "TextToText",
]
