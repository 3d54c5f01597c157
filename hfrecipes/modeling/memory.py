"""Estimates a run's memory from the model's config, before any weight is downloaded."""

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from hfrecipes.errors import UserError
from hfrecipes.modeling.hardware import total_memory

# Past this a CPU multiplies no faster, and the activations only take memory.
CPU_TOKEN_BUDGET = 1536
# The chunked head's logits and gradient, and the libraries themselves.
FIXED_BYTES = 2**30


def bytes_per_token(config: PreTrainedConfig) -> int:
    """Activations kept for the backward pass: some 20 tensors of the model's width and 4 of the feed-forward's."""
    config = config.get_text_config()
    width = getattr(config, "hidden_size", 1024)
    names = ("intermediate_size", "d_ff", "ffn_dim", "hidden_dim", "n_inner", "feed_forward_size")
    inner = next((size for name in names if isinstance(size := getattr(config, name, None), int)), 4 * width)
    return int(getattr(config, "num_hidden_layers", 24) * (20 * width + 4 * inner) * 4)


def token_budget(model: PreTrainedModel, device: torch.device) -> int:
    """How many tokens one forward pass takes. A larger step is split, with the same result."""
    held = sum(
        weight.numel() * (18 if weight.requires_grad else weight.element_size()) for weight in model.parameters()
    )
    fitting = int(0.6 * (total_memory(device) - held - FIXED_BYTES) / bytes_per_token(model.config))
    return max(256, min(fitting, CPU_TOKEN_BUDGET) if device.type == "cpu" else fitting)


def training_bytes(config: PreTrainedConfig, parameters: int, longest: int, *, lora: bool, bf16: bool) -> int:
    trained = 18 if bf16 else 16  # An fp32 weight, its gradient and two Adam moments, and autocast's copy.
    frozen = 2 if bf16 else 4
    weights = parameters * (frozen + 0.01 * trained if lora else trained)  # Adapters are about 1% of a model.
    return int(weights + longest * bytes_per_token(config) + FIXED_BYTES)


def check_training_fits(
    name: str, model: PreTrainedModel, longest: int, device: torch.device, *, lora: bool, bf16: bool
) -> None:
    config, parameters, memory = model.config, model.num_parameters(), total_memory(device)
    needed = training_bytes(config, parameters, longest, lora=lora, bf16=bf16)
    if needed <= memory:
        return
    with_lora = training_bytes(config, parameters, longest, lora=True, bf16=bf16)
    if with_lora <= memory:
        fix = f"Add --lora to the same command, which needs about {with_lora / 1e9:.1f} GB."
    elif training_bytes(config, parameters, min(longest, 256), lora=True, bf16=bf16) <= memory:
        fix = "Add --lora objective.max_length=256 to the same command."
    else:
        fix = f"Even --lora needs about {with_lora / 1e9:.1f} GB: choose a smaller --model."
    raise UserError(
        f"Training {name} ({parameters / 1e9:.1f}B parameters) needs about {needed / 1e9:.1f} GB, "
        f"and this {'machine' if device.type == 'cpu' else 'GPU'} has {memory / 1e9:.1f} GB. {fix}"
    )


def scoring_dtype(name: str, parameters: int, device: torch.device) -> torch.dtype:
    """fp32 wherever it fits, so that a score does not depend on the hardware."""
    memory = total_memory(device)
    for dtype in (torch.float32, torch.bfloat16):
        if parameters * dtype.itemsize * 1.2 + FIXED_BYTES <= memory:
            return dtype
    raise UserError(
        f"{name} has {parameters / 1e9:.1f}B parameters, which do not fit in this device's {memory / 1e9:.1f} GB "
        "even in bf16. Choose a smaller --model."
    )
