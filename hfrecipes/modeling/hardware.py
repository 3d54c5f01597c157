"""Which device and precision this machine is best at, and how much memory it has."""

import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal

import psutil
import torch

from hfrecipes.ranks import world_size
from hfrecipes.runs.writing import Json

_Card = Literal["H100", "T4"]
_standing_in: ContextVar[_Card | None] = ContextVar("standing_in", default=None)


def best_device(use_cpu: bool = False) -> torch.device:
    if not use_cpu and torch.cuda.is_available():
        return torch.device("cuda")
    if not use_cpu and torch.backends.mps.is_available() and world_size() == 1:
        return torch.device("mps")
    return torch.device("cpu")


def cpu_is_amd() -> bool:
    return "AMD" in str(torch.cpu.get_capabilities().get("cpu_name", ""))


def takes_gpu_path(device: torch.device) -> bool:
    """Whether work is queued for the device, so that reading any of its values makes the host wait."""
    return device.type == "cuda" or _standing_in.get() is not None


def has_flash_kernel(device: torch.device) -> bool:
    if _standing_in.get() == "T4":
        return False
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return takes_gpu_path(device)


@contextmanager
def standing_in_for_gpu(card: _Card = "H100") -> Iterator[None]:
    """The device then takes that card's path, so that it can be checked without one. A T4 lacks bf16 and flash."""
    token = _standing_in.set(card)
    try:
        yield
    finally:
        _standing_in.reset(token)


def bf16_is_faster(device: torch.device) -> bool:
    """torch also accepts bf16 where it is emulated. Without AMX, Intel's own instruction has 0.7 of fp32's rate."""
    if _standing_in.get() == "T4":
        return False
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "cpu":
        capabilities = torch.cpu.get_capabilities()
        return bool(capabilities.get("amx_bf16") or (cpu_is_amd() and capabilities.get("avx512_bf16")))
    return False


def training_dtype(training: Mapping[str, Any]) -> torch.dtype:
    """What these training settings multiply in."""
    if training.get("bf16"):
        return torch.bfloat16
    return torch.float16 if training.get("fp16") else torch.float32


def precision_name(training: Mapping[str, Any]) -> str:
    return {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}[training_dtype(training)]


def total_memory(device: torch.device) -> int:
    """Bytes on the device, or within a container's limit on a CPU."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    if device.type == "mps" and torch.backends.mps.is_available():
        return int(torch.mps.recommended_max_memory())
    limit_file = Path("/sys/fs/cgroup/memory.max")
    limit = limit_file.read_text().strip() if limit_file.exists() else ""
    return min(int(psutil.virtual_memory().total), int(limit) if limit.isdigit() else sys.maxsize)


def peak_memory_mb(device: torch.device) -> int:
    """The most that this process has held, on the GPU if it uses a CUDA one."""
    if device.type == "cuda":
        return round(torch.cuda.max_memory_allocated(device) / 2**20)
    if sys.platform == "win32":
        return round(psutil.Process().memory_info().peak_wset / 2**20)
    import resource

    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))


def describe_hardware(device: torch.device) -> Json:
    return {
        "device": device.type,
        "name": torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine(),
        "processes": world_size(),
        "cores": os.cpu_count(),
        "memory_mb": total_memory(device) // 2**20,
    }


def release_memory() -> None:
    """Between a run's stages. glibc would keep what the last model held, in pieces that the next cannot all use."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
