"""Opens the teacher that answers a run's unlabelled rows."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hfrecipes.api.generating import open_generator
from hfrecipes.api.request import ResolvedRecipe, resolve
from hfrecipes.api.sources import Sources
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.modeling.opening import open_model
from hfrecipes.recipe.catalog import bundled_folder
from hfrecipes.recipe.spec import Pretrained
from hfrecipes.runs.folder import RunFolder
from hfrecipes.stages.answers import Lesson, new_inputs
from hfrecipes.stages.endpoint import Endpoint
from hfrecipes.stages.teacher import LocalTeacher, Teacher
from hfrecipes.tasks.answers import answer_column, answer_form

OF_PROBABILITIES = {"teacher.weight", "teacher.temperature"}


def open_answering(resolved: ResolvedRecipe, sources: Sources, of_run: Sequence[Row]) -> Teacher | None:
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
    model = Endpoint(settings.name, settings.model) if settings.is_url else _open_local(settings.name, resolved)
    return Teacher(model, settings.max_rows, of_run)


def _open_local(name: str, student: ResolvedRecipe) -> LocalTeacher:
    """A run answers by its own recipe, a chat model is prompted, and any other model takes the student's recipe."""
    settings = {key: value for key, value in student.settings.items() if key in ("use_cpu", "model.trust_remote_code")}
    model = Pretrained(name, trust_remote_code=bool(settings.get("model.trust_remote_code")))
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


def lesson_without_labels(teacher: Teacher, resolved: ResolvedRecipe, sources: Sources) -> Lesson:
    """A teacher that was trained on the task knows its labels or its schema."""
    assert sources.unlabelled
    recipe, model = resolved.recipe, teacher.model
    spec = model.generator.spec if isinstance(model, LocalTeacher) and not model.is_prompted else None
    given = [each.table for each in (sources.eval_source, sources.test_source) if each]
    inputs = new_inputs(sources.unlabelled, None, given, recipe.data, teacher.max_rows)
    return Lesson(teacher, answer_form(recipe, spec), inputs, resolved.seed)
