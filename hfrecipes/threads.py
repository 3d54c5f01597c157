"""Defaults for the threads of torch and NumPy, which read them from the environment when they are imported."""

import math
import os
from pathlib import Path

SPINS, SPINS_WHEN_BUSY = 10_000, 2_000
"""How long a thread waits for work before it sleeps. At libgomp's 300,000, it takes a busy core's whole turn.

The lower count would slow an idle machine, where waking a thread costs more than it saves.
"""
LOAD = Path("/proc/loadavg")
QUOTA = Path("/sys/fs/cgroup/cpu.max")


def share_the_cores() -> None:
    """The user's own settings stay."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPINS_WHEN_BUSY if _is_busy() else SPINS))
    # NumPy's threads would spin for 2**28 cycles after each product, on the cores that torch's then need.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    allowed, _, period = (QUOTA.read_text() if os.access(QUOTA, os.R_OK) else "max").partition(" ")
    if allowed.isdecimal() and (cores := math.ceil(int(allowed) / int(period))) < (os.cpu_count() or 1):
        os.environ.setdefault("OMP_NUM_THREADS", str(cores))


def _is_busy() -> bool:
    """Whether other programs take a quarter of the cores, both now and over the last minute."""
    if not os.access(LOAD, os.R_OK):
        return False
    last_minute, _, _, tasks, _ = LOAD.read_text().split()
    return min(float(last_minute), int(tasks.partition("/")[0]) - 1) >= (os.cpu_count() or 1) / 4
