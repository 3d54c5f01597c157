"""One run from start to end: score the base model, train, export, and score again."""

import dataclasses
import itertools
import logging
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, TrainerCallback, enable_full_determinism

from hfrecipes import ranks
from hfrecipes.api.lifecycle import choose_folder, claimed, has_work_left, resumed
from hfrecipes.api.plan import Plan, Planner
from hfrecipes.api.request import PathLike, RecipeSource, RunRequest, gather_request
from hfrecipes.api.runs import Run, with_summary
from hfrecipes.clock import run_clock, timed_run
from hfrecipes.compute.probes import probing, share_findings
from hfrecipes.data.records import READING_VERSION
from hfrecipes.errors import UserError, own_failure
from hfrecipes.evaluate.base_model import score_base
from hfrecipes.evaluate.baselines import with_linear_baselines, with_output_baselines, with_teacher
from hfrecipes.evaluate.classes import calibrate_tagger, score_classifier
from hfrecipes.evaluate.cost import passes_after_tuning
from hfrecipes.evaluate.findings import write_findings
from hfrecipes.evaluate.forgetting import with_general_knowledge
from hfrecipes.evaluate.logits import HeldOutLogits, primary_stats, score_by_vectors
from hfrecipes.evaluate.scores import NO_SCORE, Score, score
from hfrecipes.generate.engine import TorchEngine
from hfrecipes.invocation import quoted
from hfrecipes.modeling.hardware import describe_hardware, precision_name
from hfrecipes.modeling.opening import open_model
from hfrecipes.recipe.settings import Settings, settings_of
from hfrecipes.recipe.spec import Pretrained
from hfrecipes.report.card import write_card
from hfrecipes.runs.checkpoints import Checkpoint
from hfrecipes.runs.folder import RunFolder, RunRecord
from hfrecipes.runs.writing import Json
from hfrecipes.stages.answers import ANSWERS
from hfrecipes.stages.pipeline import run_stages
from hfrecipes.stages.prune import beside_dense
from hfrecipes.stages.rejection import STAGE, drop_round_models
from hfrecipes.stages.state import StageResult
from hfrecipes.stages.tuning import refits
from hfrecipes.tasks.base import Task
from hfrecipes.tasks.objective import objective_of
from hfrecipes.train.pruning import check_reachable

logger = logging.getLogger("hfrecipes")

INPUTS_KEPT = 200
"""For an export to be compared on, where no row is scored."""
_PACKAGES = ("hfrecipes", "torch", "transformers", "datasets", "peft", "accelerate", "evaluate")


@with_summary
@timed_run()
def run(
    recipe: RecipeSource,
    data: Any = None,
    *,
    eval_data: Any = None,
    test_data: Any = None,
    labels: PathLike | Sequence[str] | Mapping[str, str] | None = None,
    unlabelled: PathLike | None = None,
    model: PathLike | Mapping[str, Any] | None = None,
    output: PathLike | None = None,
    config: PathLike | None = None,
    lora: bool | Mapping[str, Any] = False,
    qlora: bool = False,
    teacher: PathLike | Mapping[str, Any] | None = None,
    resume: bool = False,
    trust_remote_code: bool = False,
    push: str | None = None,
    public: bool = False,
    callbacks: Sequence[TrainerCallback] = (),
    **settings: Any,
) -> Run:
    """Fine-tune a recipe, given as a bundled name, a path or a `Recipe`.

    The arguments are those of `hfrecipes run`. `data` also takes a `Dataset`, a pandas frame or a list of dicts.
    A dotted setting is passed as `**{"data.limit": 100}`, or nested, as in `objective={"max_length": 128}`.
    `callbacks` go to the Trainer. A run does not store them, so pass them again to resume.
    """
    places = {"data": data, "eval_data": eval_data, "test_data": test_data, "output": output}
    flags: Settings = {
        "labels": labels,
        "unlabelled": unlabelled,
        "lora": lora,
        "qlora": qlora,
        "teacher": teacher,
        "trust_remote_code": trust_remote_code,
        "push": push,
        "public": public,
    }
    request = gather_request(recipe, settings, model=model, config=config, callbacks=callbacks, **flags, **places)
    folder = choose_folder(request, resume=resume)
    request = resumed(request, folder) if resume else request
    plan = Planner(request, folder.read_lines(ANSWERS)).plan()
    record = _record(request, plan)
    checkpoint = ranks.on_main(lambda: next(folder.checkpoints.whole(), None)) if resume else None
    if not resume or ranks.on_main(partial(has_work_left, folder, record, checkpoint)):
        _announce(plan)
        stored = folder.read_optional("base.json") if resume else {}
        # Before the folder exists, since this may be refused. A list, so that training need not hold it.
        base_model = [] if stored else [_load_base(plan)]
        with claimed(request, record, folder if resume else None) as folder:
            ranks.on_main(partial(_begin, plan, folder, checkpoint))
            base = Score(**stored) if stored else _score_base(base_model.pop(), plan)
            _train_and_judge(request, dataclasses.replace(plan, checkpoint=checkpoint), folder, base)
    ranks.wait_for_all()
    result = Run(folder.path, trust_remote_code=plan.spec.trust_remote_code)
    if push and ranks.is_main():
        try:
            logger.info(f"Pushed to {result.push(push, public=public)}")
        except UserError as error:
            retry = f"hfrecipes push {quoted(str(folder.path))} {push}"
            raise UserError(f"{error} The run is whole: retry with `{retry}`.") from error
    return result


def _announce(plan: Plan) -> None:
    if plan.lesson:
        logger.info(str(plan.lesson.cost(plan.scored)))
    if plan.spec.template_date and plan.task.writes_text:
        logger.info(f"The chat template prints the date. It is fixed at {plan.spec.template_date}, in the export too.")
    examples = f"{len(plan.train):,} examples ({plan.train.stats.tokens:,} tokens)" if len(plan.train) else "no labels"
    data = f"the sample {plan.source.table.name}" if plan.source.is_sample else plan.source.table.name
    how = "score by cross-validation" if plan.splits.scored_on == "cross_validation" and len(plan.scored) else "score"
    logger.info(
        f"{plan.spec.name} on {data}: "
        f"{'a stream' if plan.stream else examples} to train on and {len(plan.scored):,} to "
        f"{how}, on the {plan.device.type.upper()} in {precision_name(plan.training)}."
    )


def _load_base(plan: Plan) -> PreTrainedModel:
    """Refuses a model that cannot be trained, which building its loss finds out, or that cannot write."""
    model = plan.load(plan.task, announce=True)
    share_findings(model, plan.probed)
    objective_of(plan.recipe).training_loss(model)
    if plan.recipe.pruning and (wanted := plan.recipe.pruning.speedup):
        ranks.on_main(partial(check_reachable, model, plan.train, wanted))
    if plan.task.writes_text and not plan.spec.has_own_vocabulary:
        prompts = [[plan.spec.end_id, *plan.spec.tokenize("a b")], plan.spec.tokenize("a")]
        with own_failure(model), probing(model):
            model.generate(**TorchEngine(model, plan.spec).prompt_batch(prompts), max_new_tokens=2, min_new_tokens=2)
    return model


def _score_base(model: PreTrainedModel, plan: Plan) -> Score:
    if not len(plan.scored):
        return NO_SCORE
    if objective_of(plan.recipe).tunes:
        base, seconds = score_base(model, plan.splits)
        refitting = plan.train.stats.tokens / plan.scored.stats.tokens if refits(plan) else 0
        run_clock().judging = seconds * (passes_after_tuning(plan.scored, plan.splits.validation) + refitting)
    else:
        base = with_output_baselines(score_by_vectors(model, plan.scored), model, plan.splits)
    if lesson := plan.answered[0] if plan.answered else plan.lesson:
        base = lesson.with_score(base, plan.scored)
    elif plan.teacher and not plan.base_is_teacher:
        base = with_teacher(base, plan.teacher.load(plan.spec, model.dtype, model.device), plan.scored)
    return with_linear_baselines(base, model, plan.splits)


def _begin(plan: Plan, folder: RunFolder, checkpoint: Checkpoint | None) -> None:
    """Write the held-out rows, and drop log entries after the checkpoint."""
    inputs = itertools.islice(plan.rows.unlabelled or plan.train.table, INPUTS_KEPT)
    folder.write_lines(folder.held_out.name, plan.scored.table if len(plan.scored) else inputs)
    folder.write_json("metrics.json", {"data": plan.data_counts()})
    if plan.answered:
        plan.answered[1].record(folder)
    folder.cut_log(checkpoint.step if checkpoint else 0)
    if checkpoint:
        logger.info(f"Resuming from step {checkpoint.step:,}.")


def _train_and_judge(request: RunRequest, plan: Plan, folder: RunFolder, base: Score) -> None:
    if ranks.is_main():
        folder.write_json("base.json", dataclasses.asdict(base))
        folder.update_metrics(base=base.metrics, scoring=base.method)
    if plan.training.get("full_determinism"):  # The Trainer would do so only after a reference has been run.
        enable_full_determinism(plan.train.seed)
    state = run_stages(plan, folder)
    assert state.stats
    if ranks.is_main():
        folder.update_metrics(train=dataclasses.asdict(state.stats), data=plan.data_counts(), **state.sections)
    exported = plan.task_of(folder.model)
    tuned, sections = _score_export(plan, state.logits, exported, base, folder)
    if plan.prunes_dense and len(plan.scored):
        base, sections["size"] = beside_dense(plan, folder, base, exported)
    if ranks.is_main():
        folder.update_metrics(**sections)
        write_findings(folder, plan.splits, base, tuned, state.stats.steps, state.stats.best_step, request.command)
        folder.update_metrics(stages=_stage_entries(state.stages, folder.read_metrics()))
        write_card(folder, plan.recipe, exported, plan.spec, request.file.source, _teacher_name(plan))
        drop_round_models(folder)


def _teacher_name(plan: Plan) -> str | None:
    """For the card, which names no folder and no URL."""
    if not (plan.recipe.teacher and plan.recipe.teacher.name):
        return None
    if plan.recipe.teacher.is_url:
        return "a model behind an API"
    teacher = Pretrained(plan.recipe.teacher.name, trust_remote_code=plan.spec.trust_remote_code)
    return open_model(teacher).hub_id or "a model that is not on the Hub"


def _score_export(
    plan: Plan, logits: HeldOutLogits | None, exported: Task, base: Score, folder: RunFolder
) -> tuple[Score, Json]:
    """The export is what gets scored, so the metrics are those of the file that the user has."""
    validation, scored = plan.splits.validation, plan.scored
    model = plan.load(exported)
    if not plan.recipe.pruning:
        share_findings(model, plan.probed)
    if plan.splits.scored_on == "teacher":  # Nor do its answers calibrate a confidence.
        stats = primary_stats(score(model, validation, "Agreement"), validation)
        agreement = {"metric": stats.metric, "value": stats.value, "rows": len(validation.stats.kept)}
        return NO_SCORE, {"agreement": agreement}
    if exported.gives_confidence and not exported.evaluator.has_labels:
        sections = calibrate_tagger(model, validation, scored, folder.model)
        return score(model, scored, "Tuned model", samples=True), sections
    if not exported.evaluator.has_labels:
        scored = scored.with_reference(base.details["reference"]) if exported.needs_reference else scored
        return with_general_knowledge(score(model, scored, "Tuned model", samples=True), model, exported), {}
    return score_classifier(model, plan.splits, logits, folder)


def _stage_entries(stages: Sequence[StageResult], metrics: Json) -> list[Json]:
    """The models that were tuned have only now been scored."""
    metric = metrics["verdict"]["metric"]
    scores = {kind: metrics["base"].get(f"{kind}_{metric}") for kind in ("dense", "teacher")}
    scores[STAGE if any(each.name == STAGE and each.kept for each in stages) else "tuning"] = metrics["tuned"].get(
        metric
    )
    return [
        dataclasses.asdict(stage) | ({"score": scores.get(stage.name)} if stage.score is None else {})
        for stage in stages
    ]


def _record(request: RunRequest, plan: Plan) -> RunRecord:
    earlier, settings = request.earlier, settings_of(dataclasses.replace(plan.recipe, training=plan.training))
    if isinstance(plan.recipe.model, Pretrained):
        revision = plan.spec.adapter_revision if plan.spec.adapter else plan.spec.revision
        settings |= {"model.revision": revision, "model.template_date": plan.spec.template_date}
    return RunRecord(
        recipe=request.file.name,
        recipe_folder=str(request.file.folder),
        started=earlier.started if earlier else datetime.now(UTC).isoformat(timespec="seconds"),
        reading=earlier.reading if earlier else READING_VERSION,
        working_folder=earlier.working_folder if earlier else str(Path.cwd()),
        command=request.command(),
        base_model=plan.spec.hub_id,
        overrides=request.settings | plan.chosen,
        settings=settings,
        data=plan.source.record,
        eval_data=plan.rows.eval_source.record if plan.rows.eval_source else None,
        test_data=plan.rows.test_source.record if plan.rows.test_source else None,
        mix_data=plan.rows.mix_source.record if plan.rows.mix_source else None,
        unlabelled_data=plan.rows.unlabelled_source.record if plan.rows.unlabelled_source else None,
        versions={name: version(name) for name in _PACKAGES},
        hardware=describe_hardware(plan.device),
    )
