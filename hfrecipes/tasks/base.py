"""A task is an objective's settings with one model: how that is loaded, trained, used and judged."""

import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from transformers import PreTrainedModel

from hfrecipes.compute.batch import Batch
from hfrecipes.compute.linear import speed_up_inference
from hfrecipes.data.spec import Row
from hfrecipes.generate.options import task_generation_config
from hfrecipes.generate.predictor import Predictor
from hfrecipes.losses.base import Loss
from hfrecipes.modeling.loading import load_model, skeleton, without_dropout
from hfrecipes.modeling.memory import scoring_device, scoring_dtype
from hfrecipes.modeling.prompts import Prompter, language_start
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.tasks.encoding import Draw, Encoded, Example, collate, show_sequence
from hfrecipes.tasks.evaluator import Evaluator


@dataclass
class Task(Predictor):
    """Only `encode` and `predict` have to be written."""

    settings: Any
    """The `Objective`, whose type each task declares."""
    spec: ModelSpec
    evaluator: Evaluator

    cuts_rows: ClassVar[bool] = False
    """Whether it keeps only what fits the window, so that a huge text can be clipped before it is tokenized."""
    has_dropout: ClassVar[bool] = True
    takes_teacher: ClassVar[bool] = True
    """Whether the loss is that of tokens or labels, to which a teacher's can be added."""
    needs_reference: ClassVar[bool] = False
    """Whether the loss compares with the model that the run started from.

    That model then goes over the examples once. What the loss gives there as its `reference` detail comes back in
    each later batch, under the same name.
    """

    def __post_init__(self) -> None:
        self.auto_class = self.settings.model_class(self.spec)
        self.window: int = self.settings.window(self.spec)
        """The most tokens in a sequence."""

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
        """Sets whatever weights follow from the training examples, which come shuffled, before the first step."""

    def write_beside(self, folder: Path) -> None:
        """Adds whatever files other libraries need to a saved model."""

    def exports(self, model: PreTrainedModel) -> dict[str, PreTrainedModel]:
        """What to save, by the name of its folder in the run."""
        return {"model": model}

    def loss(self, model: PreTrainedModel) -> Loss:
        return self.settings.build_loss(model)

    def encode(self, row: Row, *, scoring: bool) -> Encoded[Example]:
        """A mapped row as examples, to train on or to score."""
        raise NotImplementedError

    def draw(self, example: Example, rng: random.Random) -> Example:
        """The example with its random parts, such as masks, from a generator of its own."""
        return example

    def sampler(self, examples: Iterable[Example]) -> Draw:
        """`draw` for one of these examples, where its random parts come from the others."""
        return self.draw

    def collate(self, examples: Sequence[Example]) -> Batch:
        return collate(examples, self.spec.pad_id)

    def review(self, rows: Iterable[Row]) -> str | None:
        """What the user should know about the first mapped training rows, before any run."""
        return None

    def describe(self, rows: Iterable[Row]) -> list[str]:
        """What `check` says of the mapped training rows."""
        return []

    def show(self, example: Example) -> str:
        """A drawn example as text, with special tokens, and with what is scored between ⟦ and ⟧."""
        return "\n".join(show_sequence(each, self.spec, self.spec.spell) for each in example.sequences)


class GenerativeTask(Task):
    """Gives the model the task's way of generating, which its export then keeps."""

    writes_text = True

    @property
    def prompter(self) -> Prompter:
        return Prompter(self.spec, False)

    @property
    def generation(self) -> Mapping[str, Any]:
        return self.settings.generation

    def load(self, dtype: torch.dtype, *, announce: bool = False) -> PreTrainedModel:
        model, end_id = super().load(dtype, announce=announce), self.prompter.end_id()
        preset = {**language_start(model, self.spec), **self.generation}
        model.generation_config = task_generation_config(model.generation_config, [end_id], self.spec.pad_id, preset)
        return model


def load_for_use(task: Task, device: torch.device, *, announce: bool = True, lean: bool = False) -> PreTrainedModel:
    """The model on its device, to score or to generate with."""
    parameters = skeleton(task.auto_class, task.spec).num_parameters()
    device = scoring_device(parameters, device)
    model = task.load(scoring_dtype(task.spec.name, parameters, device), announce=announce)
    speed_up_inference(model.to(device), lean=lean)
    return model
