"""One run from start to end: score the base model, train, export, and score again."""

import dataclasses
import itertools
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from hfrecipes.api.evaluation import Score, score
from hfrecipes.api.folders import choose_folder, has_work_left, resumed_settings
from hfrecipes.api.plan import Plan, make_plan
from hfrecipes.api.request import PathLike, gather_request
from hfrecipes.api.runs import Run
from hfrecipes.api.subject import RecipeSource, Subject, load_for_use, stored_recipe
from hfrecipes.errors import UserError
from hfrecipes.generation.batches import describe_input, predict_in_batches
from hfrecipes.hub.card import write_card
from hfrecipes.metrics.verdict import compare
from hfrecipes.models.hardware import describe_hardware
from hfrecipes.models.spec import ModelSpec, open_model
from hfrecipes.objectives.options import GenerationOptions
from hfrecipes.recipe.settings import settings_of
from hfrecipes.recipe.spec import Pretrained
from hfrecipes.runfolder import RunFolder, RunRecord, write_atomically
from hfrecipes.summary import RIVALS
from hfrecipes.training.runner import train_and_export

logger = logging.getLogger("hfrecipes")

SAMPLES = 3
_PACKAGES = ("hfrecipes", "torch", "transformers", "datasets", "peft", "accelerate", "evaluate")


def run(
    recipe: RecipeSource,
    data: Any = None,
    *,
    eval_data: Any = None,
    test_data: Any = None,
    model: PathLike | Mapping[str, Any] | None = None,
    output: PathLike | None = None,
    config: PathLike | None = None,
    lora: bool | Mapping[str, Any] = False,
    resume: bool = False,
    push: str | None = None,
    public: bool = False,
    **settings: Any,
) -> Run:
    """Fine-tune a recipe, given as a bundled name, a path or a `Recipe`.

    The arguments are those of `hfrecipes run`. `data` also takes a `Dataset`, a pandas frame or a list of dicts.
    A dotted setting is passed as `**{"data.limit": 100}`, or nested, as in `objective={"max_length": 128}`.
    """
    places = {"data": data, "eval_data": eval_data, "test_data": test_data, "output": output}
    request = gather_request(
        recipe, settings, model=model, config=config, lora=lora, push=push, public=public, **places
    )
    folder = choose_folder(request.output, request.file.name, resume=resume)
    if resume:
        file = stored_recipe(folder)
        request = dataclasses.replace(request, file=file, settings=resumed_settings(folder, file, request.settings))
    subject = request.subject()
    plan = make_plan(subject, request.data, request.eval_data, request.test_data)
    record = _record(subject, plan)
    if not resume or has_work_left(folder, record):
        _carry_out(subject, plan, folder, record)
    result = Run(folder.path)
    if push:
        try:
            logger.info(f"Pushed to {result.push(push, public=public)}")
        except UserError as error:
            raise UserError(f"{error} The run is whole: retry with `hfrecipes push {folder.path} {push}`.") from error
    return result


def _carry_out(subject: Subject, plan: Plan, folder: RunFolder, record: RunRecord) -> None:
    counts = plan.data_counts()
    logger.info(
        f"{plan.spec.name} on {'the sample ' * plan.source.is_sample}{plan.source.table.name}: "
        f"{len(plan.train):,} examples ({plan.train.tally.tokens:,} tokens) to train on and {len(plan.scored):,} to "
        f"score, on the {plan.device.type.upper()} in {'bf16' if plan.training['bf16'] else 'fp32'}."
    )
    model = load_for_use(plan.recipe, plan.spec, plan.device)  # Before the folder exists, since this may be refused.
    with _recorded(folder, record):
        write_atomically(folder.recipe, subject.file.source)
        folder.write_lines(folder.held_out.name, plan.scored.table.rows)
        base = score(model, plan.scored, "Base model")
        del model
        folder.update_metrics(base=base.metrics, scoring=base.method, data=counts)

        checkpoint, step = folder.latest_checkpoint()
        if checkpoint:
            logger.info(f"Resuming from step {step:,}.")
        folder.write_lines("log.jsonl", [entry for entry in folder.read_lines("log.jsonl") if entry["step"] <= step])
        effort = train_and_export(plan.train, plan.validation, plan.training, folder, checkpoint)
        folder.update_metrics(train=dataclasses.asdict(effort))

        # The export is what gets scored, so the figures are those of the file that the user has.
        spec = open_model(Pretrained(str(folder.model)))
        model = load_for_use(plan.recipe, spec, plan.device)
        tuned = score(model, plan.scored, "Tuned model")
        folder.update_metrics(tuned=tuned.metrics, verdict=_verdict(plan, base, tuned))
        folder.append_log({"step": effort.steps, **{f"eval_{name}": value for name, value in tuned.metrics.items()}})
        folder.write_lines("samples.jsonl", _samples(plan, model, spec, tuned))
        write_card(folder, plan.recipe, spec, subject.file.source)


@contextmanager
def _recorded(folder: RunFolder, record: RunRecord) -> Iterator[None]:
    """Keep the status in `run.json` true, however the block ends."""
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        folder.write_record(record)
    except OSError as error:
        raise UserError(f"Cannot write to {folder.path}: {error.strerror}. Choose another --output.") from error
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        folder.write_record(dataclasses.replace(record, status="stopped"))
        logger.warning(f"Stopped. To go on, repeat the command with --output {folder.path} --resume.")
        raise
    except Exception as error:
        folder.write_record(dataclasses.replace(record, status="failed", error=str(error)))
        raise
    folder.write_record(dataclasses.replace(record, status="done"))


def _record(subject: Subject, plan: Plan) -> RunRecord:
    return RunRecord(
        recipe=subject.file.name,
        recipe_folder=str(subject.file.folder),
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        base_model=plan.spec.hub_id,
        overrides=subject.settings,
        settings=settings_of(dataclasses.replace(plan.recipe, training=plan.training)),
        data=plan.source.record,
        eval_data=plan.scored_source.record if plan.scored_source else None,
        versions={name: version(name) for name in _PACKAGES},
        hardware=describe_hardware(plan.device),
    )


def _verdict(plan: Plan, base: Score, tuned: Score) -> dict[str, Any]:
    groups = list(plan.scored.table.rows["_group"])
    documents = [groups[row] for row in plan.scored.row_numbers()]

    def against(metric: str, rival: list[float]) -> dict[str, Any]:
        sums = rival, tuned.sums[metric], base.sums["count"]
        return dataclasses.asdict(compare(metric, *sums, documents, plan.scored.seed))

    # A scorer's `baseline_X` and `chance_X` are what X would be without learning. Where training moves one, as it
    # does by changing an encoder, the harder one counts.
    rivals = [
        {"against": rival, **against(metric, max((each.sums[f"{rival}_{metric}"] for each in (base, tuned)), key=sum))}
        for metric in tuned.sums
        for rival in RIVALS
        if f"{rival}_{metric}" in base.sums
    ]
    headline = plan.recipe.objective.watched(plan.spec)[0]
    return against(headline, base.sums[headline]) | ({"rivals": rivals} if rivals else {})


def _samples(plan: Plan, model: Any, spec: ModelSpec, tuned: Score) -> list[dict[str, Any]]:
    objective, written = plan.recipe.objective, tuned.written[:SAMPLES]
    if not written:
        rows = [objective.sample_input(row) for row in itertools.islice(plan.scored.mapped_rows(), SAMPLES)]
        (batch,) = predict_in_batches(objective, model, spec, rows, GenerationOptions(seed=plan.scored.seed))
        written = [(row, samples[0]) for row, samples in zip(rows, batch, strict=True)]
    return [{"input": describe_input(row, plan.recipe.data), **dataclasses.asdict(each)} for row, each in written]
