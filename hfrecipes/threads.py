"""Defaults for the threads of torch and NumPy, which read them from the environment when they are imported."""

import math
import os
from pathlib import Path

SPINS = 1_500
"""How long a thread waits for work before it sleeps.

From 10,000 up it takes a busy core's whole turn. At 1,000, waking threads begins to slow an idle machine.
"""
QUOTA = Path("/sys/fs/cgroup/cpu.max")


def share_the_cores() -> None:
    """The user's own settings stay."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPINS))
    # NumPy's threads would spin for 2**28 cycles after each product, on the cores that torch's then need.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    allowed, _, period = (QUOTA.read_text() if os.access(QUOTA, os.R_OK) else "max").partition(" ")
    if allowed.isdecimal() and (cores := math.ceil(int(allowed) / int(period))) < (os.cpu_count() or 1):
        os.environ.setdefault("OMP_NUM_THREADS", str(cores))
