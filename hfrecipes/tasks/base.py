"""A task is an encoder, a loss, a predictor and an evaluator, around one way to load the model."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from hfrecipes.compute.linear import speed_up_inference
from hfrecipes.generate.options import task_generation_config
from hfrecipes.generate.predictor import Predictor
from hfrecipes.losses.base import Loss
from hfrecipes.modeling.loading import load_model, skeleton, without_dropout
from hfrecipes.modeling.memory import scoring_device, scoring_dtype
from hfrecipes.modeling.prompts import Prompter, language_start
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.tasks.encoding import Encoder, Example
from hfrecipes.tasks.evaluator import Evaluator


@dataclass(frozen=True)
class Loader:
    spec: ModelSpec
    auto_class: Any
    has_dropout: bool = field(default=True, kw_only=True)

    @property
    def prompter(self) -> Prompter | None:
        """How the model is prompted, if it generates."""
        return None

    @property
    def fits_head(self) -> bool:
        """Whether the model's last layer is new, and is fitted on the frozen layers before any tuning."""
        return False

    def load(self, dtype: torch.dtype, *, announce: bool = False) -> PreTrainedModel:
        """The model on the CPU, set up for the task. With `announce`, say which of its weights start at random."""
        model = load_model(self.auto_class, self.spec, dtype, announce=announce)
        return model if self.has_dropout else without_dropout(model)

    def start(self, model: PreTrainedModel, examples: Iterable[Example]) -> None:
        """Sets whatever weights follow from the training examples, before the first step."""

    def write_beside(self, folder: Path) -> None:
        """Adds whatever files other libraries need to a saved model."""

    def exports(self, model: PreTrainedModel) -> dict[str, PreTrainedModel]:
        """What to save, by the name of its folder in the run."""
        return {"model": model}


@dataclass(frozen=True)
class GenerativeLoader(Loader):
    """Gives the model the task's way of generating, which its export then keeps."""

    generation: Mapping[str, Any]
    allow_chat: bool = False

    @property
    def prompter(self) -> Prompter:
        return Prompter(self.spec, self.allow_chat)

    def load(self, dtype: torch.dtype, *, announce: bool = False) -> PreTrainedModel:
        model, end_id = super().load(dtype, announce=announce), self.prompter.end_id()
        preset = {**language_start(model, self.spec), **self.generation}
        model.generation_config = task_generation_config(model.generation_config, [end_id], self.spec.pad_id, preset)
        return model


@dataclass(frozen=True)
class Task:
    loader: Loader
    encoder: Encoder
    loss: Callable[[PreTrainedModel], Loss]
    predictor: Predictor
    evaluator: Evaluator
    takes_teacher: bool = field(default=True, kw_only=True)
    """Whether the loss is that of tokens or labels, to which a teacher's can be added."""
    needs_reference: bool = False
    """Whether the loss compares with the model that the run started from.

    That model then goes over the examples once. What the loss gives there as its `reference` detail comes back in
    each later batch, under the same name.
    """

    @property
    def spec(self) -> ModelSpec:
        return self.loader.spec


def load_for_use(task: Task, device: torch.device, *, announce: bool = True, lean: bool = False) -> PreTrainedModel:
    """The model on its device, to score or to generate with."""
    parameters = skeleton(task.loader.auto_class, task.spec).num_parameters()
    device = scoring_device(parameters, device)
    model = task.loader.load(scoring_dtype(task.spec.name, parameters, device), announce=announce)
    speed_up_inference(model.to(device), lean=lean)
    return model
