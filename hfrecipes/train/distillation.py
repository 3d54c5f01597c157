"""Checks that a teacher reads and answers as its student does, and loads it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel, TrainingArguments

from hfrecipes.data.records import listing
from hfrecipes.errors import UserError
from hfrecipes.losses.distillation import DistillationConfig
from hfrecipes.modeling.loading import last_layer, skeleton
from hfrecipes.modeling.opening import open_model
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.recipe.spec import Pretrained, Teacher
from hfrecipes.tasks import label_map
from hfrecipes.tasks.base import Task
from hfrecipes.tasks.dataset import Examples
from hfrecipes.tasks.objective import open_task

_HEADS = ("ForSequenceClassification", "ForTokenClassification")


@dataclass(frozen=True)
class TeacherModel:
    task: Task
    """The recipe's, for the teacher."""
    classes: Sequence[int] = ()
    """For each of the student's labels, the teacher's number."""
    layers: Sequence[int] = ()

    def load(self, student: ModelSpec, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
        """Frozen, with its labels in the student's order."""
        model = self.task.load(dtype).requires_grad_(False)
        if self.classes:
            for weight in last_layer(model).parameters():
                weight.data = weight.data[list(self.classes)]
            model.config.id2label, model.config.label2id = student.config.id2label, student.config.label2id
        return model.to(device)

    def distillation_config(self, train: Examples, arguments: TrainingArguments) -> DistillationConfig:
        dtype = torch.bfloat16 if arguments.bf16 else torch.float32
        settings = train.recipe.teacher or Teacher()
        return DistillationConfig(
            self.load(train.spec, dtype, arguments.device), settings.weight, settings.temperature, self.layers
        )


def open_teacher(name: str, train: Examples) -> TeacherModel:
    student, teacher = train.spec, open_model(Pretrained(name, trust_remote_code=train.spec.trust_remote_code))
    fix = f"Tune one from a larger model of {student.name}'s family on the same rows, and give that run."
    if teacher.tokenizer.get_vocab() != student.tokenizer.get_vocab():
        raise UserError(f"The teacher {name} has another tokenizer than {student.name}. {fix}")
    if teacher.is_encoder_decoder != student.is_encoder_decoder:
        raise UserError(f"Of the teacher {name} and {student.name}, only one is an encoder-decoder. {fix}")
    if teacher.positions and teacher.positions < (window := train.task.window):
        raise UserError(
            f"The teacher {name} takes {teacher.positions} tokens, and the window is {window}. "
            f"Set objective.max_length={teacher.positions}."
        )
    kind = type(skeleton(train.task.auto_class, student)).__name__
    if not (head := next((each for each in _HEADS if kind.endswith(each)), None)):
        return TeacherModel(open_task(train.recipe, teacher))
    if not any(each.endswith(head) for each in teacher.config.architectures or ()):
        raise UserError(f"The teacher {name} has not been trained to give these labels. {fix}")
    marked = [getattr(each.config, "type_vocab_size", 0) > 1 for each in (student, teacher)]
    if getattr(student.config, "takes_pairs", False) and marked[0] != marked[1]:
        raise UserError(f"The teacher {name} tells the two texts of a pair apart in another way. {fix}")
    return TeacherModel(open_task(train.recipe, teacher), _classes(student, teacher))


def _classes(student: ModelSpec, teacher: ModelSpec) -> list[int]:
    own, its = ([each.config.id2label[at] for at in range(each.config.num_labels)] for each in (student, teacher))
    ids = label_map.label_ids(teacher.config)
    found = [at for label in own if (at := label_map.find_label(label, ids)) is not None]
    if len(own) == len(its) == 1:
        return [0]
    if not len(set(found)) == len(own) == len(its):
        raise UserError(
            f"The teacher {teacher.name} has the labels {listing(its, 6)}, and the rows have {listing(own, 6)}. "
            "Give a teacher that was tuned on the same labels."
        )
    if label_map.is_multilabel(student.config) != label_map.is_multilabel(teacher.config):
        raise UserError(f"Of the teacher {teacher.name} and the rows, only one gives a text several labels.")
    return found
