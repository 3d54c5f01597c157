"""Fewer and faster kernels on a GPU, for the length of a block. The model stays as it is."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hfrecipes.compute.head import compiled_score, score_chunk
from hfrecipes.compute.probes import holds, logits_agree, probing
from hfrecipes.modeling.compat import replaced, unsplit_blocks
from hfrecipes.modeling.lora import few_tokens

_Forward = Callable[..., Any]


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """torch prefers it on an H100, where it plans for up to 0.4 s on each new shape, and most batches have one."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


@contextmanager
def _with_forwards(forwards: Mapping[nn.Module, _Forward]) -> Iterator[None]:
    with ExitStack() as stack:
        for module, forward in forwards.items():
            stack.enter_context(replaced(module, forward=forward))
        yield


@contextmanager
def fused_norms(model: PreTrainedModel) -> Iterator[None]:
    """transformers spells RMSNorm out in some twenty kernels, forward and backward, where torch needs three."""
    named = [each for each in model.modules() if type(each).__name__.endswith(("RMSNorm", "T5LayerNorm"))]
    if compiled_score.get():  # The compiler fuses them itself, and would start anew for each of our functions.
        named = []
    with _with_forwards({norm: partial(_rms_norm, norm) for norm in named if holds(norm, partial(_is_plain, norm))}):
        yield


def _epsilon(norm: Any) -> float:
    return float(norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps)


def _rms_norm(norm: Any, hidden_states: Tensor) -> Tensor:
    dtype = torch.promote_types(hidden_states.dtype, norm.weight.dtype)
    with torch.autocast(hidden_states.device.type, enabled=False):  # Or it would keep an fp32 copy.
        return torch.rms_norm(hidden_states.to(dtype), norm.weight.shape, norm.weight.to(dtype), _epsilon(norm))


def _is_plain(norm: Any) -> bool:
    """With random weights, and a row so small that epsilon shows. Gemma's, which adds one to its weight, is not."""
    if "forward" in vars(norm) or norm.forward.__code__.co_argcount != 2:
        return False
    weight, large, small = torch.randn(3, *norm.weight.shape)
    states = torch.stack([large + 1, small * _epsilon(norm) ** 0.5])
    own = torch.func.functional_call(norm, {"weight": weight}, states)
    return logits_agree(torch.rms_norm(states, weight.shape, weight, _epsilon(norm)), own, torch.float32)


@contextmanager
def compiled(model: PreTrainedModel) -> Iterator[list[str]]:
    """Each layer, and the head's loss. Yields a remark if that is given up.

    Only training runs compiled, since each probe and evaluation would cost a compilation of its own.
    """
    layers = [each for each in model.modules() if type(each).__name__ in unsplit_blocks(model)]
    forwards = {layer: torch.compile(layer.forward, dynamic=True) for layer in layers}
    inputs = few_tokens(model)
    with replaced(model.config, use_cache=False):
        with probing(model):
            expected = model(**inputs)[0]
        with _with_forwards(forwards):
            works = layers and holds(model, lambda: logits_agree(model(**inputs)[0], expected, model.dtype))
    if not works:
        yield ["it has no layers that compile to the same results here, so it runs as it is"]
        return
    in_training = {layer: partial(_by_mode, layer, forward, layer.forward) for layer, forward in forwards.items()}
    token = compiled_score.set(torch.compile(score_chunk))
    try:
        with _with_forwards(in_training):
            yield []
    finally:
        compiled_score.reset(token)


def _by_mode(layer: nn.Module, in_training: _Forward, otherwise: _Forward, *args: Any, **kwargs: Any) -> Any:
    return (in_training if layer.training else otherwise)(*args, **kwargs)
