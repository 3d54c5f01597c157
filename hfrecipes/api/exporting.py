"""Writes a run's model for another engine, and scores it there beside `model/`."""

import itertools
import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from hfrecipes.api.evaluation import has_no_held_out_labels, held_out_examples
from hfrecipes.api.request import ResolvedRecipe
from hfrecipes.evaluate.bootstrap import compare_stats
from hfrecipes.export.base import ExportEngine, Format
from hfrecipes.export.catalog import choose_format
from hfrecipes.export.scoring import EngineScore, score_export
from hfrecipes.generate.batches import describe_input
from hfrecipes.generate.engine import Engine, TorchEngine, end_ids
from hfrecipes.metrics.terms import describe
from hfrecipes.modeling.conversation import chat_format
from hfrecipes.modeling.opening import open_model
from hfrecipes.modeling.private import make_public
from hfrecipes.report.exports import add_to_card
from hfrecipes.report.page import write_report
from hfrecipes.runs.exports import Export, weights_of
from hfrecipes.runs.folder import RunFolder
from hfrecipes.runs.writing import folder_written_aside
from hfrecipes.tasks.base import Task, load_for_use
from hfrecipes.tasks.dataset import Examples

logger = logging.getLogger("hfrecipes")

_CHECKED_PROMPTS = 500
_CHECKED_CHARACTERS = 10_000


def export(resolved: ResolvedRecipe, run: RunFolder, to: str, quantize: str | None) -> Export:
    chosen, size = choose_format(to, quantize, open_model(resolved.recipe.model))
    with run.locked():
        examples = held_out_examples(resolved)
        with folder_written_aside(run.exports / f"{to}-{size}") as aside:
            logger.info(f"Writing {to}-{size}.")
            chosen.write(examples.spec, size, aside, chat=_is_chat(examples.task))
            for name, text in examples.task.export_files().items():
                (aside / name).write_text(text, encoding="utf-8")
            make_public(run, aside)
            result = _judge(resolved, run, examples, chosen, size, aside)
            result.write(aside)
        add_to_card(run)
        write_report(run)
    return result


def _judge(
    resolved: ResolvedRecipe, run: RunFolder, examples: Examples, chosen: Format, size: str, folder: Path
) -> Export:
    plain = TorchEngine(load_for_use(examples.task, resolved.device), examples.spec)
    with closing(chosen.engine(folder, examples.spec)) as engine:
        problems = list(_problems(engine, plain, examples))
        found, reference = score_export(engine, plain, examples)
    by_agreement = has_no_held_out_labels(run)
    if by_agreement:
        found, reference = _by_agreement(found, reference), _by_agreement(reference, reference)
    metric, at = next(iter(reference.metrics)), chosen.sizes.index(size)
    point = 1.0 if describe(metric).format == "large" else 0.01
    change = found.metrics[metric] - reference.metrics[metric]
    loss = -change if examples.task.evaluator.greater_is_better(metric) else change
    verdict = compare_stats(reference.stats, found.stats, examples.seed) if reference.stats and found.stats else None
    return Export(
        path=run.exports / f"{chosen.name}-{size}",
        format=chosen.name,
        size=size,
        bytes=sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()),
        agreement=reference.agreement(found),
        metrics=found.metrics,
        reference=reference.metrics,
        speedup=reference.seconds / found.seconds,
        metric=metric,
        interval=list(verdict.interval) if verdict and verdict.interval else None,
        lost_quality=not round(loss, 9) <= point,
        larger=chosen.sizes[at - 1] if at else None,
        problems=problems,
        method=found.method,
        notes=chosen.notes(examples.spec, chat=_is_chat(examples.task)),
        weights=weights_of(run),
        by_agreement=by_agreement,
    )


def _by_agreement(score: EngineScore, reference: EngineScore) -> EngineScore:
    """Where no row is held out, an export can only be compared with the model's own answers."""
    method = f"{len(score.answers):,} of the run's inputs"
    return replace(score, metrics={"agreement": reference.agreement(score)}, stats=None, method=method)


def _is_chat(task: Task) -> bool:
    return bool(task.prompter and task.prompter.chat)


def _problems(engine: ExportEngine, plain: Engine, examples: Examples) -> Iterator[str]:
    """The rows are scored on our tokens, so the export's own tokenizer and template have to give the same."""
    spec, task, same = examples.spec, examples.task, list[bool]()
    for row in itertools.islice(examples.mapped_rows(), _CHECKED_PROMPTS):
        text = (row.get("source") or describe_input(row, examples.recipe.data))[:_CHECKED_CHARACTERS]
        if _is_chat(task):
            given = task.turns(row) or [{"role": "user", "content": text}]
            turns = [{"role": turn["role"], "content": turn["content"]} for turn in given]
            if not any(spec.special_token.search(turn["content"]) for turn in turns):  # Only we keep those as text.
                same.append(engine.own_prompt(turns) == chat_format(spec).prompt(turns))
        else:
            same.append(engine.own_tokens(text) == spec.tokenizer(text, verbose=False)["input_ids"])
    if not all(same):
        part = "chat template or tokenizer" if _is_chat(task) else "tokenizer"
        yield f"Its {part} gives other tokens than in training, for {same.count(False):,} of {len(same):,} prompts."
    for token in end_ids(plain.generation_config) if task.prompter else ():
        if not engine.stops_at(token):
            yield f"It does not stop at {spec.spell([token])}."
