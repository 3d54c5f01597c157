"""Opens a model for generation, and runs bulk jobs with it."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from hfrecipes.api.request import ResolvedRecipe
from hfrecipes.api.sheets import check_not_input
from hfrecipes.data.decoding import has_code_page
from hfrecipes.data.inputs import InputRow, read_inputs
from hfrecipes.data.records import File
from hfrecipes.data.store import digest
from hfrecipes.errors import UserError
from hfrecipes.export.catalog import FORMATS
from hfrecipes.generate.batches import Generation, Generator
from hfrecipes.generate.bulk import ADDED, ADDED_BY_CLASSIFIERS, BulkJob, field_column
from hfrecipes.generate.engine import Engine, TorchEngine
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.modeling.opening import open_model
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.recipe.catalog import find_sample, is_sample
from hfrecipes.recipe.settings import settings_of
from hfrecipes.report.exports import export_verdict
from hfrecipes.runs.writing import Json
from hfrecipes.tasks.base import load_for_use
from hfrecipes.tasks.objective import open_task
from hfrecipes.terminal import progress_bar

logger = logging.getLogger("hfrecipes")


def open_generator(resolved: ResolvedRecipe) -> Generator:
    for key in resolved.settings:
        if key != "use_cpu" and not key.startswith(("data.", "objective.", "model.")):
            raise UserError(f"{key} is a training setting. `hfrecipes generate --help` shows how to steer generation.")
    task = open_task(resolved.recipe, open_model(resolved.recipe.model))

    def in_torch(device: torch.device) -> TorchEngine:
        return TorchEngine(load_for_use(task, device), task.spec)

    def load() -> Engine:
        if not resolved.export:
            return in_torch(resolved.device)
        chosen = FORMATS[resolved.export.format]
        chosen.check_installed()
        if resolved.export.problems or resolved.export.lost_quality:
            logger.warning(export_verdict(resolved.export))
        return chosen.engine(resolved.export.path, task.spec, fallback=lambda: in_torch(torch.device("cpu")))

    return Generator(resolved.recipe, task.spec, task, load)


def generate(
    resolved: ResolvedRecipe, inputs: Sequence[str], data: Any, options: GenerationOptions
) -> Iterator[Generation]:
    generator = open_generator(resolved)
    for batch in generator.batches(_reader(resolved, generator, inputs, data, options)(), options):
        yield from batch


def generate_to_file(
    resolved: ResolvedRecipe, inputs: Sequence[str], data: Any, options: GenerationOptions, path: Path, *, resume: bool
) -> Counter[str]:
    """Write each batch as it is done, and count the statuses in the whole file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    check_not_input(path, data, resolved)
    generator = open_generator(resolved)
    read = _reader(resolved, generator, inputs, data, options)
    added = ADDED_BY_CLASSIFIERS if generator.predictor.gives_confidence else ADDED
    fields = map(field_column, generator.predictor.output_fields)
    job = BulkJob(path, read, options.samples, mark_utf8=_from_spreadsheet(data), added=(*fields, *added))
    with job.claimed(_identity(resolved, generator.spec, options), resume=resume) as done:
        if done:
            logger.info(f"{path} has {done:,} of the {job.rows:,} rows. Going on from there.")
        with progress_bar("Generating", job.rows, done=done) as bar:
            for batch in generator.batches(itertools.islice(read(), done, None), options, first=done):
                job.output.write(batch)
                bar.update(len(batch) // options.samples)
    return job.output.statuses


def _identity(resolved: ResolvedRecipe, spec: ModelSpec, options: GenerationOptions) -> Json:
    """A smaller batch may be needed to go on."""
    settings = settings_of(resolved.recipe)
    return {
        "model": spec.identity(),
        "recipe": digest(resolved.file.source),
        **{
            f"--{name.replace('_', '-')}": value
            for name, value in vars(options).items()
            if name not in ("batch_size", "config", "streamers") and not (name in ("avoid", "words") and value is None)
        },
        **({"--engine": resolved.export.name} if resolved.export else {}),
        "--set": dict(options.config),
        **{
            key: value
            for key, value in settings.items()
            if key.startswith(("objective.", "data.prompt", "data.columns."))
        },
    }


def _reader(
    resolved: ResolvedRecipe, generator: Generator, inputs: Sequence[str], data: Any, options: GenerationOptions
) -> Callable[[], Iterable[InputRow]]:
    if data is None:
        return lambda: generator.requests(inputs, options)
    if inputs:
        raise UserError("Give inputs on the command line or with --data, not both.")
    source = find_sample(resolved.file, data) if is_sample(data) else data
    limit = resolved.recipe.data.limit if "data.limit" in resolved.settings else None
    trained = generator.predictor.trained_columns
    return lambda: itertools.islice(read_inputs(source, resolved.recipe.data, trained), limit)


def _from_spreadsheet(data: Any) -> bool:
    """Excel takes a CSV file for UTF-8 only if it starts with a byte order mark, as Excel's own do."""
    if not isinstance(data, str | Path) or not Path(data).is_file():
        return False
    with Path(data).open("rb") as file:
        has_mark = file.read(3).startswith((b"\xef\xbb\xbf", b"\xff\xfe"))
    return has_mark or Path(data).suffix.lower() == ".xlsx" or has_code_page(File(Path(data), Path(data).name))
