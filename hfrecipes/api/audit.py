"""Ranks labelled rows by how likely their label is wrong, from predictions that were made without them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import softmax
from transformers import PreTrainedConfig

from hfrecipes.api.request import ResolvedRecipe, load_for_use
from hfrecipes.api.sheets import write_sheet
from hfrecipes.api.sources import LoadedData, read_source
from hfrecipes.data.inputs import read_inputs
from hfrecipes.data.records import is_empty
from hfrecipes.errors import UserError
from hfrecipes.generate.batches import describe_input
from hfrecipes.generate.bulk import column_names
from hfrecipes.limits import MAX_ROWS_TIMES_LABELS
from hfrecipes.modeling.opening import open_model
from hfrecipes.recipe.catalog import find_sample
from hfrecipes.tasks.dataset import Examples, preview_rows, without_gaps
from hfrecipes.tasks.linear import Matrix, TextVectors, fit_texts, mean_vectors
from hfrecipes.tasks.objective import objective_of, open_task

FOLDS = 5


@dataclass(frozen=True)
class Suspect:
    columns: Mapping[str, Any]
    """The row, as the user gave it."""
    text: str = ""
    label: str = ""
    suggested: str = ""
    """The likeliest label, going by the other rows."""
    suspicion: float | None = None
    """From 0 to 1, and above a half where another label is likelier. None for a row that cannot be trained on."""


def audit(resolved: ResolvedRecipe, data: Any = None) -> list[Suspect]:
    """Every row, the most suspect first. The tuned model has learned the wrong labels too, so its base is used."""
    recipe, tuned = resolved.recipe, open_task(resolved.recipe, open_model(resolved.recipe.model))
    if not (resolved.folder and tuned.evaluator.has_labels and tuned.predictor.gives_confidence):
        raise UserError("`audit` checks the labels of a run that chooses among labels, such as one of `classify`.")
    if data is None and (data := resolved.folder.read_record().data.location) is None:
        raise UserError(f"{resolved.folder.path} was trained on rows from Python. Give them again, as its data.")
    source = read_source(data, resolved)
    spec = objective_of(recipe).update_config(resolved.open_base(), preview_rows(source.table, recipe, resolved.seed))
    task, names = open_task(recipe, spec), spec.config.id2label
    examples = Examples(source.table, recipe, task, seed=resolved.seed, scoring=False)
    if len(examples) * len(names) > MAX_ROWS_TIMES_LABELS:
        raise UserError(
            f"`audit` takes up to {MAX_ROWS_TIMES_LABELS:,} rows times labels. Give a part of the rows with --data."
        )
    if len(set(examples.documents())) < FOLDS or len(names) < 2:
        raise UserError(f"`audit` needs {FOLDS} different rows and two labels, and {source.table.name} has fewer.")
    each = [examples[at] for at in range(len(examples))]
    vectors = mean_vectors(load_for_use(task, resolved.device, announce=False), each, spec.pad_id, "Reading")
    if vectors is None:
        raise UserError(
            f"{spec.name} gives no vector for each token, which `audit` needs. Audit a run of another model."
        )
    labels = np.array([example.label for example in each])
    shares = _out_of_fold(vectors, labels, np.array(examples.documents()), spec.config, resolved.seed)
    suggested, own = shares.argmax(1), shares[np.arange(len(labels)), labels].copy()
    shares[np.arange(len(labels)), labels] = 0
    suspicion = shares.max(1) / (shares.max(1) + own.astype(float))

    cells, found = _user_rows(source, data, resolved), []
    for at, number in enumerate(examples.row_numbers()):
        row = without_gaps(source.table.rows[number])
        given = cells.pop(row["_place"], None) or {name: row[name] for name in recipe.data.columns if name in row}
        text, label = describe_input(row, recipe.data), names[labels[at]]
        found.append(Suspect(given, text, label, names[suggested[at]], round(float(suspicion[at]), 6)))
    return sorted(found, key=lambda suspect: -(suspect.suspicion or 0)) + [Suspect(given) for given in cells.values()]


def _out_of_fold(
    vectors: TextVectors, labels: np.ndarray, groups: np.ndarray, config: PreTrainedConfig, seed: int
) -> Matrix:
    """Copies of a text share a fold, so that they cannot vouch for each other."""
    folds = np.random.default_rng(seed).permutation(groups.max() + 1)[groups] % FOLDS
    shares = np.empty((len(labels), config.num_labels), np.float32)
    for held in (folds == fold for fold in np.unique(folds)):
        shares[held] = softmax(fit_texts(vectors[~held], labels[~held], config).of_texts(vectors[held], config), axis=1)
    return shares


def _user_rows(source: LoadedData, data: Any, resolved: ResolvedRecipe) -> dict[str, Mapping[str, Any]]:
    """All columns of each row, by its place. A Hub data set may have no end, and is not read again."""
    if source.table.kind == "hub":
        return {}
    rows = read_inputs(find_sample(resolved.file, data) if source.is_sample else data, resolved.recipe.data)
    return {row.place: row.cells for row in rows if not is_empty(list(row.cells.values()))}


def write_audit(suspects: Sequence[Suspect], path: Path) -> None:
    added = ("suggested", "suspicion")
    names = column_names(dict.fromkeys(name for each in suspects for name in each.columns), added)
    rows = [[*map(each.columns.get, names), each.suggested, each.suspicion] for each in suspects]
    write_sheet(path, [[*names.values(), *added], *rows], mark_utf8=True)
