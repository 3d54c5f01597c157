"""Times a command from its start to its end, in a process of its own."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

HFRECIPES = (sys.executable, "-m", "hfrecipes")
_SET_BY_HFRECIPES = ("GOMP_SPINCOUNT", "OPENBLAS_THREAD_TIMEOUT")
"""On import. A peer must not inherit them."""


class Finished(NamedTuple):
    seconds: float
    peak_gb: float
    output: str


def timed(*words: object, cache: Path | str | None = None) -> Finished:
    """`cache` is where it keeps the rows that it has read, and their vectors. A command that fails ends the script."""
    environment = {name: value for name, value in os.environ.items() if name not in _SET_BY_HFRECIPES}
    if cache:
        environment["HF_DATASETS_CACHE"] = str(cache)
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        process = subprocess.Popen(list(map(str, words)), stdout=output, stderr=errors, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        output.seek(0)
        errors.seek(0)
        if status:
            sys.exit(errors.read())
        return Finished(seconds, usage.ru_maxrss / 2**20, output.read())
