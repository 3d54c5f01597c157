"""Times a whole `hfrecipes run`, and the part of it that the baselines and the forgetting check take.

python benchmarks/judging_cost.py RECIPE [the options of `hfrecipes run`]
"""

import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from hfrecipes.cli import main as command
from hfrecipes.cli.process import tune_allocator

ADDED = ("with_output_baselines", "with_linear_baselines", "with_general_knowledge")


def main() -> None:
    start, seconds = time.perf_counter(), Counter[str]()
    tune_allocator()  # As the command does, before torch is imported.
    from hfrecipes.api import finetune
    from hfrecipes.evaluate import base_model

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            begun = time.perf_counter()
            result = function(*arguments, **options)
            seconds[name] += time.perf_counter() - begun
            return result

        return call

    for module in (finetune, base_model):
        for name in vars(module).keys() & {*ADDED, "score", "run_stages"}:
            setattr(module, name, timed(name, getattr(module, name)))
    if status := command(["run", *sys.argv[1:]]):
        sys.exit(status)
    whole, added = time.perf_counter() - start, sum(seconds[name] for name in ADDED)
    print(", ".join(f"{name} {value:.0f} s" for name, value in seconds.items()))
    print(f"The run took {whole:.0f} s. Baselines and forgetting added {added / (whole - added):.1%} to the rest.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:  # So that the base is scored every time.
        os.environ["HF_DATASETS_CACHE"] = cache
        main()
