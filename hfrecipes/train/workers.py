"""Gets a run's examples to the data loader's workers where those are new processes, as on macOS and Windows."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler

import cloudpickle

from hfrecipes.compute.batch import Batch
from hfrecipes.tasks.dataset import Examples
from hfrecipes.tasks.encoding import Example


@dataclass(frozen=True)
class Collator:
    examples: Examples

    def __call__(self, batch: Sequence[Example]) -> Batch:
        return self.examples.task.collate(batch)


def _with_code(examples: Examples) -> tuple[Callable[[bytes], Examples], tuple[bytes]]:
    """A worker cannot import a recipe file or the modules beside it, so their functions are sent whole."""
    unreachable = [
        module
        for name, module in list(sys.modules.items())
        if "." not in name
        and "__file__" in getattr(module, "__dict__", {})
        and module.__name__ == name
        and not any(finder.find_spec(name, None) for finder in sys.meta_path)
    ]
    for module in unreachable:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.loads, (cloudpickle.dumps(examples),)
    finally:
        for module in unreachable:
            cloudpickle.unregister_pickle_by_value(module)


ForkingPickler.register(Examples, _with_code)
