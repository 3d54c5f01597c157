"""What each stage of a run is given, and passes on."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from transformers import PreTrainedModel, TrainerCallback

from hfrecipes.data.table import Table
from hfrecipes.evaluate.logits import HeldOutLogits
from hfrecipes.evaluate.scores import Splits
from hfrecipes.modeling.opening import open_model
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.recipe.settings import Settings
from hfrecipes.recipe.spec import Pretrained, Recipe
from hfrecipes.runs.checkpoints import Checkpoint
from hfrecipes.runs.writing import Json
from hfrecipes.stages.answers import Lesson
from hfrecipes.tasks.base import Task, load_for_use
from hfrecipes.tasks.dataset import Examples
from hfrecipes.tasks.linear import Linear
from hfrecipes.tasks.objective import open_task
from hfrecipes.train.distillation import TeacherModel
from hfrecipes.train.runner import TrainingStats
from hfrecipes.train.streaming import StreamedExamples


@dataclass(frozen=True)
class StageResult:
    """An entry of `stages` in `metrics.json`."""

    name: str
    seconds: float
    score: float | None = None
    """The primary metric of its model, on the scored rows."""
    kept: bool = True
    """Whether it went into `model/`."""


def seconds_since(began: float) -> float:
    return round(time.perf_counter() - began, 1)


@dataclass(frozen=True, kw_only=True)
class RunState:
    splits: Splits
    """Their task has the model that the next stage starts from."""
    unlabelled: Table | None
    training: Settings
    device: torch.device
    stream: StreamedExamples | None
    teacher: TeacherModel | None
    """Whose probabilities are learned."""
    lesson: Lesson | None = None
    callbacks: Sequence[TrainerCallback] = ()
    checkpoint: Checkpoint | None = None
    """Where tuning goes on."""

    stages: tuple[StageResult, ...] = ()
    head: Linear | None = None
    """A classifier's last layer, as fitted on the frozen model."""
    logits: HeldOutLogits | None = None
    """Those of a classifier whose stages were compared."""
    stats: TrainingStats | None = None
    sections: Json = field(default_factory=dict)
    """What the stages add to `metrics.json`."""

    @property
    def train(self) -> Examples:
        return self.splits.train

    @property
    def scored(self) -> Examples:
        return self.splits.scored

    @property
    def recipe(self) -> Recipe:
        """With the defaults that follow the model and the data."""
        return self.train.recipe

    @property
    def task(self) -> Task:
        return self.train.task

    @property
    def spec(self) -> ModelSpec:
        return self.train.spec

    @property
    def prunes_dense(self) -> bool:
        return bool(self.recipe.pruning and self.recipe.pruning.from_dense)

    @property
    def base_is_teacher(self) -> bool:
        """Then it is tuned already, and is the dense model of any pruning."""
        return bool(self.teacher and self.teacher.task.spec.location == self.spec.location)

    @property
    def teacher_reads_once(self) -> bool:
        """A classifier's logits are few enough to keep for all epochs. Pruning needs the hidden states too."""
        return bool(self.teacher and self.task.evaluator.has_labels and not (self.recipe.pruning or self.stream))

    @property
    def learns_names(self) -> bool:
        return any(stage.name == "names" and stage.kept for stage in self.stages)

    def load(self, task: Task, *, announce: bool = False) -> PreTrainedModel:
        return load_for_use(task, self.device, announce=announce, lean=self.recipe.is_quantized)

    def task_of(self, model: Path) -> Task:
        """For a model that a stage has written."""
        return open_task(self.recipe, open_model(Pretrained(str(model), trust_remote_code=self.spec.trust_remote_code)))
