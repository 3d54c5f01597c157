"""The output head and its cross-entropy, a chunk of positions at a time."""

from dataclasses import dataclass
from typing import Any

import torch
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn

from hfrecipes.scoring.linear import linear
from hfrecipes.training import compat

# 96 MB of fp32 logits on a CPU, and 1 GB on a GPU. Smaller chunks spend their time adding up the weight's gradient.
CHUNK_LOGITS = {"cpu": 3 * 2**23, "mps": 2**25, "cuda": 2**28}


@dataclass(frozen=True)
class Head:
    """A linear output layer, and what the model does to its logits afterwards."""

    linear: nn.Linear
    extra_bias: Tensor | None
    scale: float
    cap: float | None

    @classmethod
    def of(cls, model: Any) -> "Head | None":
        """The model's head, or None if it is adapted, quantised or placed by a device map."""
        layer = model.get_output_embeddings()
        # With a few rows in training, peft's wrapper gives the whole matrix as its `weight`.
        inner = layer.original_module if isinstance(layer, TrainableTokensWrapper) else layer
        if type(inner) is not nn.Linear or compat.has_device_hook(inner):
            return None
        config = model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        cap = getattr(config, "final_logit_softcapping", None)
        return cls(layer, getattr(model, "final_logits_bias", None), scale, cap)

    def finish(self, raw: Tensor) -> Tensor:
        """The linear layer's output as the model's fp32 logits. May overwrite `raw`."""
        logits = raw.float()
        if self.extra_bias is not None:
            logits += self.extra_bias.to(logits)
        if self.scale != 1.0:
            logits *= self.scale
        if self.cap:
            logits.div_(self.cap).tanh_().mul_(self.cap)
        return logits

    def cross_entropy(
        self, hidden: Tensor, targets: Tensor, smoothing: float, top_k: int | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The summed loss of (positions, width) states, and each position's figures."""
        figures: dict[str, Tensor] = {}
        layer, train = self.linear, torch.is_grad_enabled()
        loss = _ChunkedLoss.apply(hidden, layer.weight, layer.bias, self, targets, smoothing, top_k, train, figures)
        return loss, figures


def position_figures(log_probs: Tensor, targets: Tensor, smoothing: float, top_k: int | None) -> dict[str, Tensor]:
    """Loss, negative log-likelihood and hits for each row of (positions, classes) log-probabilities."""
    nll = -log_probs.gather(1, targets[:, None])[:, 0]
    loss = (1 - smoothing) * nll - smoothing * log_probs.mean(1) if smoothing else nll
    with torch.no_grad():
        # `argmax` is many times slower than `amax` on a CPU, so it only settles the rows that can be hits.
        hits = log_probs.amax(1) == -nll
        if not targets.is_cpu:
            hits = log_probs.argmax(1) == targets
        elif hits.any():
            hits[hits.clone()] = torch.from_numpy(log_probs.detach()[hits].numpy().argmax(1)) == targets[hits]
        figures = {"loss": loss, "nll": nll, "accuracy": hits}
        if top_k:
            best = log_probs.topk(min(top_k, log_probs.shape[1])).indices
            figures[f"top{top_k}_accuracy"] = (best == targets[:, None]).any(1)
    return figures


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist, so that they are neither kept nor computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: Head,
        targets: Tensor,
        smoothing: float,
        top_k: int | None,
        train: bool,
        figures: dict[str, Tensor],
    ) -> Tensor:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        wants_hidden, wants_weight, wants_bias = (train and wanted for wanted in ctx.needs_input_grad[:3])
        grad_hidden = torch.empty_like(hidden) if wants_hidden else None
        grad_weight: Tensor | None = None
        grad_bias = torch.zeros(len(weight), device=weight.device) if wants_bias else None
        cast_weight, cast_bias = weight.to(dtype), None if bias is None else bias.to(dtype)
        chunks = max(1, -(-len(hidden) * len(weight) // CHUNK_LOGITS.get(device, 2**25)))
        parts, start = [], 0
        for states, wanted in zip(hidden.to(dtype).tensor_split(chunks), targets.tensor_split(chunks), strict=True):
            logits = head.finish(linear(states, cast_weight, cast_bias))
            log_probs = torch.log_softmax(logits, 1, out=None if head.cap or not logits.is_cpu else logits)
            parts.append(position_figures(log_probs, wanted, smoothing, top_k))
            if not train:
                continue
            grad = _logit_gradient(head, logits, log_probs, wanted, smoothing)
            if grad_bias is not None:
                grad_bias += grad.sum(0)
            grad = grad.to(dtype)
            if grad_hidden is not None:
                grad_hidden[start : start + len(states)] = grad @ cast_weight
            if wants_weight:
                grad_weight = _add_product(grad_weight, grad.T, states)
            start += len(states)
            del logits, log_probs, grad  # Or they would live on beside the next chunk's.
        figures.update({name: torch.cat([part[name] for part in parts]) for name in parts[0]})
        ctx.grads = grad_hidden, grad_weight, grad_bias
        return figures["loss"].sum()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        # Handed over and not copied, so there can be no second backward pass.
        grads = [None if grad is None else grad.mul_(grad_outputs[0]) for grad in vars(ctx).pop("grads")]
        return (*grads, *[None] * 6)


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """In fp32, and where it can, without a second matrix of the head's size."""
    if total is None:
        return (left @ right).float()
    return total.addmm_(left, right) if left.dtype == total.dtype else total.add_(left @ right)


def _logit_gradient(head: Head, logits: Tensor, log_probs: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """The summed loss's gradient at the linear layer's output. Overwrites `logits` and `log_probs`."""
    grad = log_probs.exp_()
    grad[torch.arange(len(targets), device=targets.device), targets] -= 1 - smoothing
    if smoothing:
        grad -= smoothing / grad.shape[1]
    if head.cap:
        grad *= logits.div_(head.cap).square_().neg_().add_(1)
    if head.scale != 1.0:
        grad *= head.scale
    return grad
