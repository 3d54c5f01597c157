"""The Reformer. Importing this registers it."""

from hfrecipes.compute.shapes import CAUSAL_SHAPES
from hfrecipes.modeling.architectures import ARCHITECTURES, Architecture
from hfrecipes.research.reformer.model import ChunkedShape, ReformerModelWithLMHead, new_reformer

ARCHITECTURES["reformer"] = Architecture(new_reformer, ReformerModelWithLMHead, unused_weights=("lm_head.bias",))
CAUSAL_SHAPES["reformer"] = ChunkedShape
