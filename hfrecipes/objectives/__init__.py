"""What a model learns to predict, and how it is then used."""

from hfrecipes.objectives.base import Encoded, Objective, Prediction
from hfrecipes.objectives.causal import CausalLM
from hfrecipes.objectives.chat import Chat
from hfrecipes.objectives.ci import RigidFormat
from hfrecipes.objectives.classify import Classify
from hfrecipes.objectives.electra import ReplacedTokens
from hfrecipes.objectives.masked import MaskedLM
from hfrecipes.objectives.sentences import Coherence, NextSentence
from hfrecipes.objectives.text_to_text import TextToText

__all__ = [
    "CausalLM",
    "Chat",
    "Classify",
    "Coherence",
    "Encoded",
    "MaskedLM",
    "NextSentence",
    "Objective",
    "Prediction",
    "ReplacedTokens",
    "RigidFormat",
    "TextToText",
]
