"""The output head and its cross-entropy, a chunk of positions at a time."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from hfrecipes.compute.linear import InferenceLinear, linear
from hfrecipes.modeling import compat

# 96 MB of fp32 logits on a CPU, and 1 GB on a GPU. Smaller chunks spend their time adding up the weight's gradient.
CHUNK_LOGITS = {"cpu": 3 * 2**23, "mps": 2**25, "cuda": 2**28}
compiled_score: ContextVar[Callable[..., Any] | None] = ContextVar("compiled_score", default=None)
"""`score_chunk` as one kernel, while a model trains compiled."""


@dataclass(frozen=True)
class Head:
    """A linear output layer, and what the model does to its logits afterwards."""

    linear: nn.Linear
    plain: nn.Linear
    """The same layer, inside any wrapper of peft's, which passes on nothing but `weight`."""
    extra_bias: Tensor | None
    scale: float
    cap: float | None

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Head | None":
        """The model's head, or None if it is adapted, quantised or placed by a device map."""
        layer = model.get_output_embeddings()
        # With a few rows in training, peft's wrapper gives the whole matrix as its `weight`.
        inner = layer.original_module if isinstance(layer, TrainableTokensWrapper) else layer
        if type(inner) not in (nn.Linear, InferenceLinear) or compat.has_device_hook(inner):
            return None
        config = model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        cap = getattr(config, "final_logit_softcapping", None)
        return cls(layer, inner, getattr(model, "final_logits_bias", None), scale, cap)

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
        self,
        hidden: Tensor,
        targets: Tensor,
        smoothing: float,
        top_k: int | None,
        *,
        summed: bool,
        weight: Tensor | None = None,
        soft: "SoftTargets | None" = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss at each of (positions, width) states, or its sum, and each position's metrics.

        `weight` stands in for the layer's own. `soft` is mixed into the loss, and not into the metrics.
        """
        weight = self.linear.weight if weight is None else weight
        needs_grad = torch.is_grad_enabled()
        score = (needs_grad and compiled_score.get()) or score_chunk
        job = _Job(self, targets, smoothing, top_k, summed, needs_grad, soft, score)
        return _ChunkedLoss.apply(hidden, weight, self.plain.bias, job), job.metrics


@dataclass(frozen=True)
class SoftTargets:
    """What a teacher predicts at the scored positions, after Hinton, Vinyals and Dean (2015)."""

    output: Tensor
    """Its logits, or the input of its `head`."""
    head: Head | None
    weight: float
    temperature: float

    @torch.no_grad()
    def probabilities(self, start: int, count: int, classes: int) -> Tensor:
        """Two models of one tokenizer may pad its vocabulary to different sizes."""
        logits = self.output[start : start + count]
        if head := self.head:
            weight, bias = head.linear.weight, head.plain.bias
            logits = head.finish(linear(logits.to(weight.dtype), weight, bias))
        shares = (logits[:, :classes].float() / self.temperature).softmax(1)
        return shares if shares.shape[1] == classes else functional.pad(shares, (0, classes - shares.shape[1]))

    def mixed(self, own_loss: Tensor, log_probs: Tensor, wanted: Tensor) -> Tensor:
        """Each position's loss, from the student's softened log-probabilities and the teacher's probabilities."""
        divergence = torch.xlogy(wanted, wanted).sum(1) - (wanted * log_probs).sum(1)
        return (1 - self.weight) * own_loss + self.weight * self.temperature**2 * divergence

    def loss(self, own_loss: Tensor, logits: Tensor) -> Tensor:
        log_probs = (logits.float() / self.temperature).log_softmax(1)
        return self.mixed(own_loss, log_probs, self.probabilities(0, *logits.shape))


def position_metrics(log_probs: Tensor, targets: Tensor, smoothing: float, top_k: int | None) -> dict[str, Tensor]:
    """Loss, negative log-likelihood and hits for each row of (positions, classes) log-probabilities."""
    nll = -log_probs.gather(1, targets[:, None])[:, 0]
    loss = (1 - smoothing) * nll - smoothing * log_probs.mean(1) if smoothing else nll
    metrics = {"loss": loss, "nll": nll, "accuracy": log_probs.argmax(1) == targets}
    if top_k:
        best = log_probs.detach().topk(min(top_k, log_probs.shape[1])).indices
        metrics[f"top{top_k}_accuracy"] = (best == targets[:, None]).any(1)
    return metrics


@dataclass
class _Job:
    head: Head
    targets: Tensor
    smoothing: float
    top_k: int | None
    summed: bool
    needs_grad: bool
    soft: SoftTargets | None
    score: Callable[..., tuple[dict[str, Tensor], Tensor | None, Tensor | None]]
    metrics: dict[str, Tensor] = field(default_factory=dict)


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist, so that they are never kept.

    The gradient of the head's own weights mixes the positions. Unless the loss is their plain sum, it has to wait
    for the backward pass, which computes the logits again. So does every gradient in fp16, which would overflow or
    vanish without the loss's scale.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, job: _Job) -> Tensor:
        device = hidden.device.type
        ctx.dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        ctx.job, ctx.wanted = job, [job.needs_grad and wanted for wanted in ctx.needs_input_grad[:3]]
        ctx.waits = any(ctx.wanted) if ctx.dtype == torch.float16 else not job.summed and any(ctx.wanted[1:])
        if ctx.waits:
            ctx.save_for_backward(hidden, weight, bias)
        job.metrics, ctx.grads = _run_chunks(
            job, hidden, weight, bias, ctx.dtype, [False] * 3 if ctx.waits else ctx.wanted
        )
        loss = job.metrics.pop("mixed", job.metrics["loss"])
        return loss.sum() if job.summed else loss.clone()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        scale = grad_outputs[0] if ctx.job.summed else grad_outputs[0][:, None]
        if ctx.waits:
            hidden, weight, bias = ctx.saved_tensors
            scale = scale.expand(len(hidden), 1)
            return *_run_chunks(ctx.job, hidden, weight, bias, ctx.dtype, ctx.wanted, scale)[1], None
        # Handed over and not copied, so there can be no second backward pass.
        return *(None if grad is None else grad.mul_(scale) for grad in vars(ctx).pop("grads")), None


def _run_chunks(
    job: _Job,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    wanted: list[bool],
    scale: Tensor | None = None,
) -> tuple[dict[str, Tensor], list[Tensor | None]]:
    """Each position's metrics, and the `wanted` gradients of the three inputs. `scale` weighs the positions."""
    wants_hidden, wants_weight, wants_bias = wanted
    grad_hidden = torch.empty_like(hidden) if wants_hidden else None
    grad_weight: Tensor | None = None
    grad_bias = torch.zeros(len(weight), device=weight.device) if wants_bias else None
    cast_weight, cast_bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    chunks = max(1, math.ceil(len(hidden) * len(weight) / CHUNK_LOGITS.get(hidden.device.type, 2**25)))
    parts, start = [], 0
    for states, targets in zip(hidden.to(dtype).tensor_split(chunks), job.targets.tensor_split(chunks), strict=True):
        places, start = slice(start, start + len(states)), start + len(states)
        taught = job.soft.probabilities(places.start, len(states), len(weight)) if job.soft else None
        scales = None if scale is None else scale[places]
        metrics, grad, of_bias = job.score(job, linear(states, cast_weight, cast_bias), targets, taught, wanted, scales)
        parts.append(metrics)
        if grad is None:
            continue
        if grad_bias is not None and of_bias is not None:
            grad_bias += of_bias
        if grad_hidden is not None:
            grad_hidden[places] = grad @ cast_weight
        if wants_weight:
            grad_weight = _add_product(grad_weight, grad.T, states)
        del grad, taught  # Or they would live on beside the next chunk's.
    metrics = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    return metrics, [grad_hidden, grad_weight, grad_bias]


def score_chunk(
    job: _Job, raw: Tensor, targets: Tensor, taught: Tensor | None, wanted: list[bool], scale: Tensor | None
) -> tuple[dict[str, Tensor], Tensor | None, Tensor | None]:
    """From the linear layer's output: each position's metrics, the gradient there, and the bias's."""
    dtype, logits = raw.dtype, job.head.finish(raw)
    del raw
    softened = (logits / job.soft.temperature).log_softmax(1) if job.soft else None
    log_probs = torch.log_softmax(logits, 1, out=None if job.head.cap or not logits.is_cpu else logits)
    metrics = position_metrics(log_probs, targets, job.smoothing, job.top_k)
    if job.soft and softened is not None and taught is not None:
        metrics["mixed"] = job.soft.mixed(metrics["loss"], softened, taught)
        softened.exp_().sub_(taught)
    if not any(wanted):
        return metrics, None, None
    grad = _logit_gradient(job, logits, log_probs, targets, softened)
    if scale is not None:
        grad *= scale
    return metrics, grad.to(dtype), grad.sum(0) if wanted[2] else None


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """In fp32, and where it can, without a second matrix of the head's size."""
    if total is None:
        return (left @ right).float()
    if left.is_cuda and left.itemsize == 2:
        return torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    return total.addmm_(left, right) if left.dtype == total.dtype else total.add_(left @ right)


def _logit_gradient(job: _Job, logits: Tensor, log_probs: Tensor, targets: Tensor, excess: Tensor | None) -> Tensor:
    """The summed loss's gradient at the linear layer's output. Overwrites `logits` and `log_probs`.

    `excess` is the student's softened probabilities less the teacher's.
    """
    head, smoothing = job.head, job.smoothing
    grad = log_probs.exp_()
    if torch.compiler.is_compiling():  # Writing to some places would end the kernel.
        grad -= (1 - smoothing) * (torch.arange(grad.shape[1], device=grad.device) == targets[:, None])
    else:
        grad[torch.arange(len(targets), device=targets.device), targets] -= 1 - smoothing
    if smoothing:
        grad -= smoothing / grad.shape[1]
    if job.soft and excess is not None:
        grad.mul_(1 - job.soft.weight).add_(excess, alpha=job.soft.weight * job.soft.temperature)
    if head.cap:
        grad *= logits.div_(head.cap).square_().neg_().add_(1)
    if head.scale != 1.0:
        grad *= head.scale
    return grad
