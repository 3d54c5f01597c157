"""What a model learns to predict, and how it is then used."""

from hfrecipes.objectives.base import Objective
from hfrecipes.objectives.causal import CausalLM
from hfrecipes.objectives.ci import RigidFormat
from hfrecipes.objectives.masked import MaskedLM
from hfrecipes.objectives.text_to_text import TextToText

__all__ = ["CausalLM", "MaskedLM", "Objective", "RigidFormat", "TextToText"]
