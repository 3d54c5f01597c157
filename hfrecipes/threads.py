"""Defaults for the threads of torch and NumPy, which read them from the environment when they are imported."""

import math
import os
from pathlib import Path

SPINS = 10_000
"""How long a thread waits for work before it sleeps. At libgomp's 300,000, it takes a busy core's whole turn."""
QUOTA = Path("/sys/fs/cgroup/cpu.max")


def share_the_cores() -> None:
    """The user's own settings stay."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPINS))
    allowed, _, period = (QUOTA.read_text() if os.access(QUOTA, os.R_OK) else "max").partition(" ")
    if allowed.isdecimal() and (cores := math.ceil(int(allowed) / int(period))) < (os.cpu_count() or 1):
        os.environ.setdefault("OMP_NUM_THREADS", str(cores))
