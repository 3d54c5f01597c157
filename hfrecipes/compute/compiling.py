"""Compiles a model's norms and feed-forward blocks. They take no mask, so packing never makes them compile again."""

import torch
from transformers import PreTrainedModel

from hfrecipes.compute.probes import holds, logits_agree, probing
from hfrecipes.modeling.lora_targets import few_tokens

_BLOCKS = ("MLP", "RMSNorm", "T5LayerNorm", "ActDense")


def compile_blocks(model: PreTrainedModel) -> list[str]:
    """Returns a remark if that is given up."""
    blocks = [module for module in model.modules() if type(module).__name__.endswith(_BLOCKS)]
    inputs = {name: values.to(model.device) for name, values in few_tokens(model).items()}
    with probing(model):
        expected = model(**inputs)[0]
    for block in blocks:
        vars(block)["forward"] = torch.compile(block.forward, dynamic=True)
    if blocks and holds(model, lambda: logits_agree(model(**inputs)[0], expected, model.dtype)):
        return []
    for block in blocks:
        del vars(block)["forward"]
    return ["it has no blocks that compile to the same results here, so it runs as it is"]
