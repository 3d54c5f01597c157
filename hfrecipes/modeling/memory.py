"""Estimates a run's memory from the model's config, before any weight is downloaded."""

import itertools
import logging
from contextlib import suppress

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from hfrecipes.errors import UserError
from hfrecipes.modeling import compat
from hfrecipes.modeling.hardware import total_memory
from hfrecipes.modeling.quantizing import BYTES_A_WEIGHT, quantizable
from hfrecipes.recipe.spec import Lora

logger = logging.getLogger("hfrecipes")

# Past this a CPU multiplies no faster, and the activations only take memory.
CPU_TOKEN_BUDGET = 1536
LORA_CPU_TOKEN_BUDGET = 512  # Adapters have next to no gradient to add up between passes, so small ones cost nothing.
# The chunked head's logits and gradient, and the libraries themselves.
FIXED_BYTES = 2**30
WAYS = ("full", "--lora", "--qlora")
"""To train, each in less memory than the one before."""


def bytes_per_token(config: PreTrainedConfig, *, recomputed: bool = False) -> int:
    """Activations kept for the backward pass: some 20 tensors of the model's width and 4 of the feed-forward's.

    Where they are recomputed, those of two layers, and the input of each.
    """
    config = config.get_text_config()
    width = getattr(config, "hidden_size", 1024)
    names = ("intermediate_size", "d_ff", "ffn_dim", "hidden_dim", "n_inner", "feed_forward_size")
    inner = next((size for name in names if isinstance(size := getattr(config, name, None), int)), 4 * width)
    layers, a_layer = getattr(config, "num_hidden_layers", 24), 20 * width + 4 * inner
    return int(4 * (layers * width + 2 * a_layer if recomputed else layers * a_layer))


def token_budget(model: PreTrainedModel, device: torch.device, *, half: bool = False) -> int:
    """How many tokens one forward pass takes. A larger step is split, with the same result."""
    held = sum(
        weight.numel() * (18 if weight.requires_grad else weight.element_size()) for weight in model.parameters()
    )
    a_token = bytes_per_token(model.config, recomputed=compat.recomputes_activations(model))
    if half and device.type == "cuda":
        a_token //= 2
    fitting = int(0.6 * (total_memory(device) - held - FIXED_BYTES) / a_token)
    on_cpu = LORA_CPU_TOKEN_BUDGET if hasattr(model, "peft_config") else CPU_TOKEN_BUDGET
    return max(256, min(fitting, on_cpu) if device.type == "cpu" else fitting)


def way_of(lora: Lora | None) -> str:
    """Which of the `WAYS` a recipe trains in."""
    return "full" if not lora else "--qlora" if lora.quantized else "--lora"


def least_memory(model: PreTrainedModel, longest: int, *, half: bool) -> dict[str, int]:
    """The bytes that training on the longest example takes, in each of the `WAYS`."""
    return {way: training_bytes(model, way, longest, half=half) for way in WAYS}


def training_bytes(model: PreTrainedModel, way: str, longest: int, *, half: bool, recomputed: bool = False) -> int:
    parameters, quantized = model.num_parameters(), 0
    trained = 18 if half else 16  # An fp32 weight, its gradient and two Adam moments, and autocast's copy.
    others = longest * bytes_per_token(model.config, recomputed=recomputed) + FIXED_BYTES
    if way == "full":
        return int(parameters * trained + others)
    if way == "--qlora":
        with suppress(UserError):  # It has no layer to adapt.
            quantized = sum(layer.get_parameter("weight").numel() for layer in quantizable(model, "").values())
    frozen = (parameters - quantized) * (2 if half else 4) + quantized * BYTES_A_WEIGHT
    adapters = 0.01 * parameters * trained  # They are about 1% of a model.
    return int(frozen + adapters + others)


def check_training_fits(
    name: str, model: PreTrainedModel, longest: int, device: torch.device, *, way: str, half: bool, recomputed: bool
) -> None:
    memory, needed = total_memory(device), training_bytes(model, way, longest, half=half, recomputed=recomputed)
    if needed <= memory:
        return
    savers = [
        ("", longest, recomputed),
        (f"{compat.RECOMPUTING}=true", longest, True),
        (f"{compat.RECOMPUTING}=true objective.max_length=256", min(longest, 256), True),
    ]
    for (settings, tokens, recomputes), other_way in itertools.product(savers, WAYS[WAYS.index(way) :]):
        size = training_bytes(model, other_way, tokens, half=half, recomputed=recomputes)
        if size <= memory:
            words = settings if other_way == way else f"{other_way} {settings}".strip()
            fix = f"Add {words} to the same command, which needs about {size / 1e9:.1f} GB."
            break
    else:
        fix = f"Even --qlora needs about {size / 1e9:.1f} GB: choose a smaller --model."
    raise UserError(
        f"Training {name} ({model.num_parameters() / 1e9:.1f}B parameters) needs about {needed / 1e9:.1f} GB, "
        f"and this {'machine' if device.type == 'cpu' else 'GPU'} has {memory / 1e9:.1f} GB. {fix}"
    )


def scoring_device(parameters: int, device: torch.device) -> torch.device:
    """A model that trains quantized or sharded may not fit one GPU whole."""
    if device.type == "cuda" and _scoring_bytes(parameters, torch.bfloat16) > total_memory(device):
        logger.warning("The whole model does not fit on the GPU, so it is scored and run on the CPU, which is slow.")
        return torch.device("cpu")
    return device


def _scoring_bytes(parameters: int, dtype: torch.dtype) -> float:
    return parameters * dtype.itemsize * 1.2 + FIXED_BYTES


def scoring_dtype(name: str, parameters: int, device: torch.device) -> torch.dtype:
    """fp32 wherever it fits, so that a score does not depend on the hardware."""
    memory = total_memory(device)
    for dtype in (torch.float32, torch.bfloat16):
        if _scoring_bytes(parameters, dtype) <= memory:
            return dtype
    raise UserError(
        f"{name} has {parameters / 1e9:.1f}B parameters, which do not fit in this device's {memory / 1e9:.1f} GB "
        "even in bf16. Choose a smaller --model."
    )
