"""QLoRA (Dettmers, Pagnoni, Holtzman and Zettlemoyer 2023): the frozen linear layers in four bits, by bitsandbytes."""

from importlib.util import find_spec

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hfrecipes.errors import UserError, own_failure
from hfrecipes.invocation import install_command
from hfrecipes.modeling import compat
from hfrecipes.modeling.lora import candidates, few_tokens
from hfrecipes.ranks import world_size
from hfrecipes.recipe.spec import Lora

BYTES_A_WEIGHT = 0.52
"""NF4, with its blocks' scales quantized too."""


def check_installed() -> None:
    if not find_spec("bitsandbytes"):
        raise UserError(f"--qlora needs bitsandbytes: {install_command('qlora')}")


def quantizable(model: PreTrainedModel, name: str) -> dict[str, nn.Module]:
    """The body's linear layers, but for those whose weights the model reads itself. It needs no weights to tell."""
    layers, whole = candidates(model, name, Lora()).layers, compat.kept_in_fp32(model)
    plain = ((path, layer) for path, layer in layers.items() if type(layer) in (nn.Linear, Conv1D))
    return {path: layer for path, layer in plain if not set(path.split(".")) & set(whole)}


def quantize(model: PreTrainedModel, name: str, dtype: torch.dtype, device: torch.device) -> None:
    """A layer at a time on `device`. All other weights are cast to `dtype`.

    The model stays there, since a CPU takes seconds for each pass in four bits. One that may be sharded goes back.
    """
    from bitsandbytes.nn import Linear4bit, Params4bit

    home = device if world_size() == 1 else torch.device("cpu")
    for path in list(quantizable(model, name)):
        layer = model.get_submodule(path)
        weight = layer.get_parameter("weight").data
        weight = (weight.T if isinstance(layer, Conv1D) else weight).to(dtype).contiguous()
        small = Linear4bit(weight.shape[1], len(weight), False, dtype, quant_type="nf4", device="meta")
        small.weight = Params4bit(weight, requires_grad=False, quant_type="nf4", module=small)
        small.bias = layer.bias
        # Out of training, it would repack its weight for a kernel that has no backward pass.
        small.support_avx512bf16_for_cpu = False
        model.set_submodule(path, small.to(device).to(home))
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.data = weight.data.to(dtype, copy=True)  # A copy, so that the mapped file can go.
    model.to(home)
    model.is_loaded_in_4bit = True  # What peft looks for.
    with own_failure(model), torch.no_grad():
        if not model(**few_tokens(model))[0].isfinite().all():
            raise UserError(f"{name} does not work in four bits. Use --lora in place of --qlora.")
