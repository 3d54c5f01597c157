"""Opens the teacher that answers a run's unlabelled rows."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hfrecipes.api.division import Division
from hfrecipes.api.generating import open_generator
from hfrecipes.api.request import ResolvedRecipe, resolve
from hfrecipes.api.sources import Sources
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.modeling.opening import open_model
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.recipe.catalog import bundled_folder
from hfrecipes.recipe.spec import Pretrained, Recipe
from hfrecipes.runs.folder import RunFolder
from hfrecipes.stages.answers import Answers, Lesson, new_inputs, with_rows
from hfrecipes.stages.endpoint import Endpoint
from hfrecipes.stages.teacher import LocalTeacher, Teacher
from hfrecipes.tasks.answers import answer_column, answer_form
from hfrecipes.tasks.base import Task
from hfrecipes.tasks.dataset import Examples
from hfrecipes.tasks.objective import Suggestion
from hfrecipes.train.distillation import TeacherModel, open_teacher

OF_PROBABILITIES = {"teacher.weight", "teacher.temperature"}
FEW_BESIDE_A_TEACHER = 400
"""With fewer labelled rows, half of them are scored."""


def open_answering(resolved: ResolvedRecipe, sources: Sources, of_run: Sequence[Row] | None) -> Teacher | None:
    """None where the run has no teacher, or nothing for one to answer."""
    recipe, settings = resolved.recipe, resolved.recipe.teacher
    if not (settings and settings.name):
        return None
    if not sources.unlabelled:
        if settings.is_url or settings.max_rows:
            raise UserError("The teacher has nothing to answer. Give it inputs with --unlabelled FILE.")
        return None
    if settings.is_url and not recipe.pruning and resolved.settings.keys() & OF_PROBABILITIES:
        raise UserError("A teacher at a URL gives no probabilities. Leave teacher.weight and teacher.temperature out.")
    if not answer_column(recipe):
        raise UserError("This recipe's rows have no answer that a teacher could give. Leave --unlabelled out.")
    if recipe.data.streaming:
        raise UserError("A teacher's answers cannot be added to a stream. Use data.limit in place of data.streaming.")
    if recipe.training.get("minutes"):
        raise UserError("--minutes cannot plan a teacher's answers. Leave one out.")
    model = Endpoint(settings.name, settings.model) if settings.is_url else _open_local(settings.name, resolved)
    return Teacher(model, settings.max_rows, of_run)


def _open_local(name: str, student: ResolvedRecipe) -> LocalTeacher:
    """A run answers by its own recipe, a chat model is prompted, and any other model takes the student's recipe."""
    settings = {key: value for key, value in student.settings.items() if key in ("use_cpu", "model.trust_remote_code")}
    model = Pretrained(name, trust_remote_code=student.trusts_code)
    spec = open_model(model)
    has_head = any("Classification" in each for each in spec.config.architectures or ())
    if RunFolder(path := Path(name).expanduser()).exists():
        resolved = resolve(path, settings)
    elif spec.tokenizer.chat_template and not has_head:
        resolved = resolve(bundled_folder() / "chat.py", settings | {"objective.generation.max_new_tokens": 512}, name)
    else:
        resolved = replace(student, recipe=replace(student.recipe, model=model), settings=settings)
    own, its = student.recipe.data, resolved.recipe.data
    if not its.is_conversation and (its.input_columns, its.prompt) != (own.input_columns, own.prompt):
        raise UserError(f"The teacher {name} reads other inputs. Give a run of this recipe, with the same data.prompt.")
    return LocalTeacher(open_generator(resolved), is_prompted=its.is_conversation)


def lesson_without_labels(teacher: Teacher | None, resolved: ResolvedRecipe, sources: Sources) -> Lesson | None:
    """A teacher that was trained on the task knows its labels or its schema."""
    if not (teacher and sources.unlabelled) or len(sources.source.table.rows):
        return None
    recipe, model = resolved.recipe, teacher.model
    spec = model.generator.spec if isinstance(model, LocalTeacher) and not model.is_prompted else None
    given = [each.table for each in (sources.eval_source, sources.test_source) if each]
    inputs = new_inputs(sources.unlabelled, None, given, recipe.data, teacher.max_rows)
    return Lesson(teacher, answer_form(recipe, spec), inputs, resolved.seed)


def with_answers(sources: Sources, answers: Answers, recipe: Recipe) -> Sources:
    """The teacher's rows stand in for the user's, of which there are none."""
    table = with_rows(sources.source.table, answers.rows, recipe.data)
    return replace(sources, source=replace(sources.source, table=table), is_answered=True)


def more_to_score(teacher: Teacher | None, sources: Sources) -> Suggestion | None:
    if not (teacher and teacher.model.is_prompted and sources.unlabelled) or sources.eval_source or sources.test_source:
        return None
    suggestion = Suggestion({"data.eval_size": 0.5}, "The teacher adds rows to train on, and only yours can score")
    return suggestion if len(sources.source.table.rows) < FEW_BESIDE_A_TEACHER else None


def with_fewer_epochs(
    suggestion: Suggestion | None, recipe: Recipe, rows: Division, teacher: Teacher | None
) -> Suggestion | None:
    """Epochs that make up for few rows, less what the teacher's rows make up for."""
    if not (suggestion and teacher and rows.unlabelled and (epochs := suggestion.settings.get("num_train_epochs"))):
        return suggestion
    own, added = len(rows.train.rows), min(len(rows.unlabelled.rows), teacher.max_rows)
    fewer = max(math.ceil(epochs * own / (own + added)), recipe.training.get("num_train_epochs", 1))
    return replace(suggestion, settings=suggestion.settings | {"num_train_epochs": min(epochs, fewer)})


def teacher_positions(resolved: ResolvedRecipe, student: ModelSpec, *, answers: bool) -> int | None:
    """The most tokens that a teacher takes, where it has to read every example for its probabilities."""
    teacher, only_answers = resolved.recipe.teacher, answers and not resolved.settings.keys() & OF_PROBABILITIES
    if not (teacher and teacher.name) or teacher.is_url or only_answers:
        return None
    return open_model(Pretrained(teacher.name, trust_remote_code=student.trust_remote_code)).positions


def sharing_probabilities(resolved: ResolvedRecipe, train: Examples, *, answers: bool) -> TeacherModel | None:
    """Beside a teacher's answers, only a classifier's probabilities are learned unasked, since they take one pass."""
    recipe = train.recipe
    if not (recipe.teacher and recipe.teacher.name) or recipe.teacher.is_url:
        return None
    is_dense = recipe.pruning and recipe.teacher.name == train.spec.name
    if not answers or is_dense or resolved.settings.keys() & OF_PROBABILITIES:
        return open_teacher(recipe.teacher.name, train)
    if train.task.evaluator.has_classes and not recipe.pruning:
        with suppress(UserError):  # With another tokenizer, its answers have to do.
            return open_teacher(recipe.teacher.name, train)
    return None


def with_teacher_settled(recipe: Recipe, task: Task) -> Recipe:
    """Pruning does without a dense model where it could not learn from one, or would have to read a stream twice."""
    pruning, named = recipe.pruning, recipe.teacher and recipe.teacher.name
    speedup = pruning and pruning.speedup
    if not task.takes_teacher and (named or speedup):
        what = "--teacher" if named else "pruning.speedup"
        raise UserError(f"{what} is for recipes that predict tokens or labels, which this one does not. Leave it out.")
    if pruning and (recipe.data.streaming or not task.takes_teacher):
        pruning = replace(pruning, from_dense=False)
    if recipe.teacher and not named and not (pruning and pruning.from_dense):
        raise UserError("The teacher settings need a teacher. Name one with --teacher, or leave them out.")
    return replace(recipe, pruning=pruning)
