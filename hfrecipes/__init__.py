"""Fine-tuning recipes for Hugging Face models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hfrecipes.data.spec import Data, Row
from hfrecipes.errors import RunFailed, UserError
from hfrecipes.recipe.spec import Lora, Metric, Pretrained, Pruning, Recipe, RejectionSampling, Scratch, Teacher
from hfrecipes.threads import share_the_cores

if TYPE_CHECKING:
    from hfrecipes.api.finetune import run
    from hfrecipes.api.runs import Run, load
    from hfrecipes.train.trainer import RecipeTrainer

__all__ = [
    "Data",
    "Lora",
    "Metric",
    "Pretrained",
    "Pruning",
    "Recipe",
    "RecipeTrainer",
    "RejectionSampling",
    "Row",
    "Run",
    "RunFailed",
    "Scratch",
    "Teacher",
    "UserError",
    "load",
    "run",
]

# These import torch, which `--help` and `list` must not wait for.
_LAZY = {"run": "api.finetune", "Run": "api.runs", "load": "api.runs", "RecipeTrainer": "train.trainer"}

share_the_cores()


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'hfrecipes' has no attribute {name!r}")
    import_module("hfrecipes.research.reformer")  # `RecipeTrainer` must know how to batch one.
    return getattr(import_module(f"hfrecipes.{_LAZY[name]}"), name)
