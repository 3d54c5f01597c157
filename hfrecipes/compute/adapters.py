"""A LoRA layer as three products that add into each other, with no pass over its output to scale or to add."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn

from hfrecipes.compute.linear import linear
from hfrecipes.compute.redirect import replaced_forward


@contextmanager
def fused_adapters(model: nn.Module) -> Iterator[None]:
    """Those that are plain and in fp32."""
    with ExitStack() as stack:
        for layer in model.modules() if hasattr(model, "peft_config") and not torch.is_autocast_enabled("cpu") else ():
            if type(layer) is LoraLinear and _is_plain(layer):
                stack.enter_context(replaced_forward(layer, partial(_forward, layer)))
        yield


def _is_plain(layer: Any) -> bool:
    base, names = layer.base_layer, list(layer.active_adapters)
    if type(base) is not nn.Linear or layer.disable_adapters or layer.merged or names != list(layer.lora_A):
        return False
    weights = [*base.parameters(), *layer.lora_A.parameters(), *layer.lora_B.parameters()]
    return (
        len(names) == 1
        and not (
            layer.lora_variant or layer.lora_bias[names[0]] or any(each.requires_grad for each in base.parameters())
        )
        and type(layer.lora_dropout[names[0]]) is nn.Identity
        and all(each.dtype == torch.float32 for each in weights)
    )


def _forward(layer: Any, states: Tensor) -> Tensor:
    (name,), base = layer.active_adapters, layer.base_layer
    down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
    found = _Adapted.apply(states.reshape(-1, states.shape[-1]), base.weight, base.bias, down, up, layer.scaling[name])
    return found.unflatten(0, states.shape[:-1])


class _Adapted(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        narrow, ctx.scale = (states @ down.T).mul_(scale), scale
        ctx.save_for_backward(states, weight, down, up, narrow)
        return linear(states, weight, bias).addmm_(narrow, up.T)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (states, weight, down, up, narrow), grad = ctx.saved_tensors, grad_outputs[0].contiguous()
        grad_narrow = (grad @ up).mul_(ctx.scale)
        grad_states = linear(grad, weight.T, None).addmm_(grad_narrow, down) if ctx.needs_input_grad[0] else None
        return grad_states, None, None, grad_narrow.T @ states, grad.T @ narrow, None
