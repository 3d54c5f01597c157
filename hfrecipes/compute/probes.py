"""Tries a model on a few tokens, so that nothing about it has to be looked up by its name."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hfrecipes.compute.batch import UNSCORED, Batch

LENGTHS = (4, 5, 3, 6)

Probed = dict[tuple[type, torch.dtype, torch.device], dict[Hashable, Any]]
"""The results of probes, by a model's class, precision and device."""

_FOUND: WeakKeyDictionary[Any, Probed] = WeakKeyDictionary()


def probe_batch(model: PreTrainedModel, lengths: Sequence[int] = LENGTHS, seed: int = 0) -> Batch:
    """Random tokens, labelled with themselves and padded on the right."""
    config = model.config.get_text_config()
    size, shape = config.vocab_size, (len(lengths), max(lengths))
    # From the middle of the vocabulary, since special tokens sit at its ends.
    ids = torch.randint(size // 4, size // 2 + 1, shape, generator=torch.Generator().manual_seed(seed))
    real = torch.arange(shape[1]) < torch.tensor(lengths)[:, None]
    if model.config.is_encoder_decoder and isinstance(end := getattr(config, "eos_token_id", None), int):
        ids[range(len(ids)), real.sum(1) - 1] = end  # As classifiers, these look for it.
    ids = ids.masked_fill(~real, max(0, getattr(config, "pad_token_id", None) or 0) % size)
    batch = {"input_ids": ids, "attention_mask": real.long(), "labels": ids.masked_fill(~real, UNSCORED)}
    return {name: values.to(model.device) for name, values in batch.items()}


@contextmanager
def probing(model: nn.Module) -> Iterator[None]:
    """No dropout, gradient or autocast, and no trace left on the model or on the random state."""
    modes, device = {module: module.training for module in model.modules()}, next(model.parameters()).device
    model.eval()
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]), torch.autocast(device.type, enabled=False):
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def holds(model: nn.Module, probe: Callable[[], bool]) -> bool:
    """A model that fails on what a probe gives it does not have what the probe looks for."""
    try:
        with probing(model):
            return probe()
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return False


def findings(model: PreTrainedModel) -> dict[Hashable, Any]:
    """Where the results of probes are kept for as long as the model lives."""
    return _FOUND.setdefault(model, {}).setdefault((type(model), model.dtype, model.device), {})


def share_findings(model: PreTrainedModel, probed: Probed) -> None:
    """Among models that differ only in the values of their weights."""
    _FOUND[model] = probed


def found_once(model: PreTrainedModel, name: Hashable, probe: Callable[[], bool]) -> bool:
    found = findings(model)
    if name not in found:
        found[name] = holds(model, probe)
    return bool(found[name])


def logits_agree(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Whether two sets of logits differ by no more than rounding in `dtype` explains."""
    if actual.shape != expected.shape:
        return False
    tf32 = actual.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    tolerance = 5e-2 if torch.finfo(dtype).bits < 32 else 5e-3 if tf32 else 1e-4
    least = 3e-4  # A classifier's few logits may all be near zero, and their rounding is no smaller for that.
    return bool((actual.float() - expected.float()).norm() <= max(tolerance * expected.float().norm(), least))


def is_mixture(model: PreTrainedModel) -> bool:
    """An expert multiplies the tokens of all examples together, so their rounding depends on each other."""
    return any("expert" in f"{name} {type(module).__name__}".lower() for name, module in model.named_modules())


def reach(model: PreTrainedModel) -> float:
    """The most tokens at which every layer still sees all earlier ones, with the same rotation of positions."""
    config = model.config.get_text_config(decoder=True)
    settings = {**vars(config), **(getattr(config, "rope_parameters", None) or {})}
    names = ("sliding_window", "attention_chunk_size", "original_max_position_embeddings", "max_position_embeddings")
    return min((settings[name] for name in names if settings.get(name)), default=torch.inf)
