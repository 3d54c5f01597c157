"""Opens a model for generation, and runs bulk jobs with it."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hfrecipes.api.resolving import ResolvedRecipe, load_for_use
from hfrecipes.data.inputs import InputRow, read_inputs
from hfrecipes.errors import UserError
from hfrecipes.generate.batches import Generation, Generator
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.generate.output_file import OutputFile
from hfrecipes.modeling.opening import open_model
from hfrecipes.progress import progress_bar
from hfrecipes.recipe.catalog import find_sample
from hfrecipes.tasks.objective import open_task

logger = logging.getLogger("hfrecipes")


def open_generator(resolved: ResolvedRecipe) -> Generator:
    for key in resolved.settings:
        if key != "use_cpu" and not key.startswith(("data.", "objective.", "model.")):
            raise UserError(f"{key} is a training setting. `hfrecipes generate --help` shows how to steer generation.")
    task = open_task(resolved.recipe, open_model(resolved.recipe.model))
    return Generator(resolved.recipe, task.spec, task.predictor, lambda: load_for_use(task, resolved.device))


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
    generator = open_generator(resolved)
    read = _reader(resolved, generator, inputs, data, options)
    # Reading it all once finds a broken line before any work is done, and every column for the header.
    columns: dict[str, None] = {}
    rows = 0
    for request in read():
        columns |= dict.fromkeys(request.cells)
        rows += 1
    output = OutputFile(path, list(columns), options.samples, mark_utf8=_from_spreadsheet(data))
    done = output.open(read(), resume=resume)
    if done:
        logger.info(f"{path} has {done:,} of the {rows:,} rows. Going on from there.")
    with progress_bar("Generating", rows, done=done) as bar:
        for batch in generator.batches(itertools.islice(read(), done, None), options, first=done):
            output.write(batch)
            bar.update(len(batch) // options.samples)
    return output.statuses


def _reader(
    resolved: ResolvedRecipe, generator: Generator, inputs: Sequence[str], data: Any, options: GenerationOptions
) -> Callable[[], Iterable[InputRow]]:
    if data is None:
        return lambda: generator.requests(inputs, options)
    if inputs:
        raise UserError("Give inputs on the command line or with --data, not both.")
    source = find_sample(resolved.file) if isinstance(data, str) and data == "sample" else data
    limit = resolved.recipe.data.limit if "data.limit" in resolved.settings else None
    return lambda: itertools.islice(read_inputs(source, resolved.recipe.data), limit)


def _from_spreadsheet(data: Any) -> bool:
    """Excel takes a CSV file for UTF-8 only if it starts with a byte order mark, as Excel's own do."""
    if not isinstance(data, str | Path) or not Path(data).is_file():
        return False
    with Path(data).open("rb") as file:
        return Path(data).suffix.lower() == ".xlsx" or file.read(3).startswith((b"\xef\xbb\xbf", b"\xff\xfe"))
