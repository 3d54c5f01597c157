"""What a model learns to predict, and how it is then used."""

import hfrecipes.research.reformer  # noqa: F401 - It has no objective of its own.
from hfrecipes.generate.predictor import Prediction
from hfrecipes.research.electra.task import ReplacedTokens
from hfrecipes.research.sentences.task import Coherence, NextSentence
from hfrecipes.research.songnet.task import RigidFormat
from hfrecipes.tasks.chat.prefer import Prefer
from hfrecipes.tasks.chat.task import Chat
from hfrecipes.tasks.classify.task import Classify
from hfrecipes.tasks.embed.task import Embed
from hfrecipes.tasks.encoding import Encoded
from hfrecipes.tasks.extract.task import Extract
from hfrecipes.tasks.lm.causal import CausalLM
from hfrecipes.tasks.lm.masked import MaskedLM
from hfrecipes.tasks.objective import Objective
from hfrecipes.tasks.seq2seq.task import TextToText
from hfrecipes.tasks.table.task import TableToText
from hfrecipes.tasks.tag.task import Tag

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
