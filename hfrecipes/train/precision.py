"""Tries the model on the hardware that it is to train on, and settles the device and the precision."""

import logging
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from hfrecipes.errors import UserError
from hfrecipes.modeling.compat import RECOMPUTING
from hfrecipes.modeling.hardware import bf16_is_faster, release_memory, training_dtype
from hfrecipes.modeling.memory import check_training_fits, way_of
from hfrecipes.recipe.settings import Settings
from hfrecipes.tasks.dataset import Examples
from hfrecipes.train.arguments import is_sharded, resolve_training
from hfrecipes.train.runner import load_for_training, with_any_reference

logger = logging.getLogger("hfrecipes")

PROBED_EXAMPLES = 4
LARGEST_ACTIVATION = torch.finfo(torch.float16).max / 2
"""The other half is room for the examples that were not tried, and for what training changes."""


def settle_hardware(train: Examples, skeleton: nn.Module, device: torch.device) -> tuple[torch.device, Settings]:
    """The device, and the training settings for it. Refuses a run that cannot fit, before it loads any weight."""
    given = train.recipe.training
    training = resolve_training(given, device)
    if given.get("bf16") and device.type == "cpu" and not bf16_is_faster(device):
        logger.warning("On this CPU, bf16 is slower than leaving it off.")
    _check_fits(train, skeleton, training, device)
    if device.type == "mps" and not _takes_a_step(train, device):
        device = torch.device("cpu")
        return device, resolve_training(given, device)
    if training.get("fp16") and _overflows_fp16(train, torch.device("cpu") if is_sharded(training) else device):
        if given.get("fp16"):
            raise UserError(f"{train.spec.name} overflows in fp16. Leave fp16=true out.")
        logger.info(f"{train.spec.name} overflows in fp16, and this GPU has no bf16, so it trains in fp32.")
        training["fp16"] = False
        _check_fits(train, skeleton, training, device)
    return device, training


def _check_fits(train: Examples, skeleton: nn.Module, training: Settings, device: torch.device) -> None:
    if is_sharded(training):
        return
    check_training_fits(
        train.spec.name,
        skeleton,
        train.stats.longest,
        device,
        way=way_of(train.recipe.lora),
        half=training_dtype(training) != torch.float32,
        recomputed=bool(training.get(RECOMPUTING)),
    )


def _takes_a_step(train: Examples, device: torch.device) -> bool:
    """An Apple GPU may lack an operation that the model needs."""
    model = load_for_training(train, torch.float32)
    try:
        model.to(device).train()
        train.task.loss(model).sums(with_any_reference(train).batch([0], device)).loss.sum().backward()
        torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], fused=True).step()
    except (RuntimeError, NotImplementedError, TypeError, AssertionError) as error:
        reason = str(error).strip().partition("\n")[0]
        logger.warning(f"A first step failed on the Apple GPU ({reason}), so the run goes on with the CPU.")
        return False
    return True


def _overflows_fp16(train: Examples, device: torch.device) -> bool:
    """Whether any layer's fp16 values come near the largest that fp16 holds, as Gemma 3's and flan-t5's do."""
    model = load_for_training(train, torch.float16).to(device).eval()
    peaks = [torch.zeros((), device=device)]

    def watch(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        for values in (*inputs, output):
            if isinstance(values, Tensor) and values.dtype == torch.float16 and values.numel():
                peaks.append(values.abs().max().float())

    loss = train.task.loss(model)
    batches = [train.batch([number], device) for number in train.spread(PROBED_EXAMPLES)]
    with ExitStack() as stack, torch.no_grad(), torch.autocast(device.type, torch.float16):
        loss.sums(batches[0])  # Its own probes come first, since they put NaN in on purpose.
        for module in model.modules():
            if list(module.parameters(recurse=False)):
                stack.enter_context(module.register_forward_hook(watch))
        losses = [loss.sums(batch).loss.sum() for batch in batches]
    fits = torch.stack(losses).isfinite().all() and torch.stack(peaks).max() < LARGEST_ACTIVATION
    del model, loss
    release_memory()
    return not fits
