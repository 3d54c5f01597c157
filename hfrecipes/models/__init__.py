"""Loading, adapting and exporting models. Importing this registers SongNet with transformers' Auto classes."""

from hfrecipes.models.songnet import SongNetConfig, SongNetForCausalLM

__all__ = ["SongNetConfig", "SongNetForCausalLM"]
