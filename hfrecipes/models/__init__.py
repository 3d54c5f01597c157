"""Loading, adapting and exporting models. Importing this registers our architectures with the Auto classes."""

from hfrecipes.models.sentences import CoherenceConfig, CoherenceModel, NextSentenceConfig, NextSentenceModel
from hfrecipes.models.songnet import SongNetConfig, SongNetForCausalLM

__all__ = [
    "CoherenceConfig",
    "CoherenceModel",
    "NextSentenceConfig",
    "NextSentenceModel",
    "SongNetConfig",
    "SongNetForCausalLM",
]
