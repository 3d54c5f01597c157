"""Scores the model that a run starts from. The result is cached by content, for the next run on the same rows."""

import json
import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

from transformers import PreTrainedModel
from xxhash import xxh3_128

from hfrecipes import ranks
from hfrecipes.data import store
from hfrecipes.errors import writing_to
from hfrecipes.evaluate.baselines import with_output_baselines
from hfrecipes.evaluate.forgetting import QUESTIONS, with_general_knowledge
from hfrecipes.evaluate.scores import SCORING_SETTINGS, Score, Splits, score
from hfrecipes.modeling.weights import weights_digest
from hfrecipes.recipe.catalog import bundled_rows
from hfrecipes.runs.writing import write_atomically

logger = logging.getLogger("hfrecipes")


def score_base(model: PreTrainedModel, splits: Splits) -> tuple[Score, float]:
    """With the baselines that write. Also the seconds that the model's own score took."""
    path = ranks.on_main(partial(_cache_file, model, splits))
    if path and (cached := ranks.on_main(partial(_load, path))):
        logger.info("The base model's scores are those of an earlier run on the same rows.")
        return cached
    began, scored = time.perf_counter(), splits.scored
    base = with_general_knowledge(score(model, scored, "Base model", samples=True), model, scored.task)
    seconds = time.perf_counter() - began
    base = with_output_baselines(base, model, splits)
    if path and ranks.is_main():
        with writing_to(path.parent), suppress(FileNotFoundError):  # Another run wrote it at the same moment.
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, json.dumps([asdict(base), seconds]))
    return base, seconds


def _load(path: Path) -> tuple[Score, float] | None:
    with suppress(OSError, ValueError):  # Then it is scored again.
        stored, seconds = json.loads(path.read_bytes())
        os.utime(path.parent)
        return Score(**stored), seconds
    return None


def _cache_file(model: PreTrainedModel, splits: Splits) -> Path | None:
    """None where a user's code has a part in the score, since that may read anything."""
    objective = splits.scored.recipe.objective
    packages = {type(each).__module__.partition(".")[0] for each in (objective, *vars(objective).values())}
    is_bundled = packages <= {"hfrecipes", "builtins"}
    if not is_bundled or objective.own_metrics or objective.checker or splits.scored.spec.trust_remote_code:
        return None
    digest = xxh3_128()
    for each in _inputs(model, splits):
        digest.update(repr(each).encode())
    return store.cache_folder() / f"{store.SCORES}{digest.hexdigest()}" / "base.json"


def _inputs(model: PreTrainedModel, splits: Splits) -> Iterator[object]:
    """All that the score depends on: the code, the model, the settings and the rows."""
    scored = splits.scored
    yield [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))], bundled_rows(QUESTIONS)
    yield sorted(release.name for folder in sys.path for release in Path(folder).glob("*.dist-info"))
    yield weights_digest(model.parameters()), model.device.type, ranks.world_size()
    yield scored.spec.config, getattr(model, "generation_config", None)
    yield sorted(scored.spec.tokenizer.get_vocab().items()), scored.spec.tokenizer.chat_template
    yield scored.recipe.objective, scored.recipe.model, scored.recipe.data, scored.recipe.pruning, scored.seed
    yield [scored.recipe.training.get(name) for name in SCORING_SETTINGS]
    yield from scored
    yield from scored.mapped_rows()
    if scored.task.evaluator.needs_outputs:  # The baselines learn from the other rows.
        yield splits.own_count
        yield from splits.own_rows()
        yield from splits.validation.mapped_rows()
