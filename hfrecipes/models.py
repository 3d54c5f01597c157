"""The architectures that transformers lacks. Importing this registers them with the Auto classes."""

from hfrecipes.research.sentences.model import CoherenceConfig, CoherenceModel, NextSentenceConfig, NextSentenceModel
from hfrecipes.research.songnet.model import SongNetConfig, SongNetForCausalLM

__all__ = [
    "CoherenceConfig",
    "CoherenceModel",
    "NextSentenceConfig",
    "NextSentenceModel",
    "SongNetConfig",
    "SongNetForCausalLM",
]
