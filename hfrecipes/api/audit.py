"""Says which rows to label next, and which labels are likely wrong. The sheet that it writes is the only state."""

import hashlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import logit, softmax

from hfrecipes.api.division import FAIR_REASONS
from hfrecipes.api.next_rows import Pool
from hfrecipes.api.request import ResolvedRecipe
from hfrecipes.api.sheets import check_new_sheet, check_not_input, write_sheet
from hfrecipes.api.sources import LoadedData, read_source, read_unlabelled, rows_and_labels
from hfrecipes.data.blanks import is_blank
from hfrecipes.data.inputs import read_inputs
from hfrecipes.data.layouts.labels import is_coded
from hfrecipes.data.records import as_text, is_empty
from hfrecipes.data.spec import Data
from hfrecipes.data.split import select
from hfrecipes.data.table import Table
from hfrecipes.errors import UserError
from hfrecipes.evaluate.logits import FOLDS
from hfrecipes.generate.batches import describe_input
from hfrecipes.generate.bulk import column_names
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.limits import MAX_ROWS_TIMES_LABELS
from hfrecipes.metrics.folds import folds
from hfrecipes.modeling.loading import last_layer
from hfrecipes.modeling.opening import open_model
from hfrecipes.recipe.catalog import find_sample
from hfrecipes.stages.graph import MOST_TEXTS
from hfrecipes.tasks import label_map
from hfrecipes.tasks.base import Task, load_for_use
from hfrecipes.tasks.dataset import Examples, without_gaps
from hfrecipes.tasks.label_texts import input_examples, name_examples, round_number
from hfrecipes.tasks.linear import Linear, fit_texts
from hfrecipes.tasks.objective import objective_of, open_task
from hfrecipes.tasks.vectors import head_inputs, mean_vectors

logger = logging.getLogger("hfrecipes")

RANDOM_EVERY = 5
"""Every fifth row to label is drawn at random. Only those can say how good the model is."""
_OF_LABELS = ("suggested", "suspicion")
_OF_ROUNDS = ("label_next", "suggested", "confidence", "suspicion", "label_group", "label_round", "label_reason")


@dataclass
class AuditRow:
    columns: Mapping[str, Any]
    """The row, as the user gave it."""
    text: str = ""
    label: str = ""
    suggested: str = ""
    """The likeliest label: going by the other rows, or for an unlabelled row the model's answer."""
    suspicion: float | None = None
    """From 0 to 1, and above a half where another label is likelier. Only a row that can be trained on has one."""
    confidence: float | None = None
    label_next: int | None = None
    """Its place among the rows to label."""
    label_group: int | None = None
    """Its group of rows that may fit no label."""
    label_round: int | None = None
    label_reason: str = ""
    """`chosen` or `random` once asked for, `skipped` if it was then left empty, `given` if it came with a label."""
    place_in_group: int = field(default=0, repr=False)
    """The most typical rows come first."""


@dataclass(frozen=True)
class _Text:
    """A row that the model can read."""

    row: AuditRow
    group: str
    is_labelled: bool


def audit(resolved: ResolvedRecipe, data: Any = None, next: int = 50, output: Path | None = None) -> list[AuditRow]:
    """Every row: those to label, the groups, the most suspect, and then the others."""
    tuned, spec = open_task(resolved.recipe, open_model(resolved.recipe.model)), resolved.recipe.data
    if not (resolved.folder and tuned.evaluator.has_labels) or label_map.is_regression(tuned.spec.config):
        raise UserError("`audit` checks the labels of a run that chooses among labels, such as one of `classify`.")
    if next < 0:
        raise UserError(f"--next is how many rows to ask for, and cannot be {next}.")
    if data is None and (data := resolved.folder.read_record().data.location) is None:
        raise UserError(f"{resolved.folder.path} was trained on rows from Python. Give them again, as its data.")
    if output:
        check_new_sheet(output)
        check_not_input(output, data, resolved)
    source, more = read_source(data, resolved), read_unlabelled(resolved)
    sheet = _Sheet(spec)
    sheet.read(source, find_sample(resolved.file, data) if source.is_sample else data)
    labelled = sheet.texts(source.table, is_labelled=True)
    unlabelled = [(source.unlabelled, sheet.texts(source.unlabelled))] if source.unlabelled else []
    if more and (table := sheet.add(more, [*labelled, *(text for _, texts in unlabelled for text in texts)])):
        unlabelled.append((table, sheet.texts(table)))
    is_enough = len({text.group for text in labelled}) >= FOLDS and tuned.evaluator.has_classes
    if not (is_enough or unlabelled):
        raise UserError(
            f"`audit` needs unlabelled rows, or {FOLDS} different rows with one label each. {source.table.name} has "
            "neither."
        )
    if is_enough:
        _rate_labels(resolved, source.table, labelled)
    if unlabelled:
        _choose(resolved, tuned, [(source.table, labelled), *unlabelled], next)
    rows = sorted(sheet.rows.values(), key=_position)
    if output:
        has_rounds = any(row.label_reason for row in rows)
        sheet.write(rows, output, _OF_ROUNDS if has_rounds else _OF_LABELS, list(tuned.spec.config.id2label.values()))
    return rows


def _position(row: AuditRow) -> tuple[float, ...]:
    """The sort is stable, so rows that tie keep the file's order."""
    trust = 1 if row.suspicion is None else -row.suspicion
    return row.label_next or np.inf, row.label_group or np.inf, row.place_in_group, trust


class _Sheet:
    """The user's rows with all their columns, by their places."""

    def __init__(self, spec: Data) -> None:
        self.spec = spec
        self.rows: dict[tuple[bool, str], AuditRow] = {}
        """By whether a row is of --unlabelled, and its place."""
        self._is_more = False
        self.names: dict[str, str] = {}
        """The user's name for each of the recipe's columns."""

    def read(self, source: LoadedData, data: Any) -> None:
        """A Hub data set may have no end, and is not read again."""
        for given in () if source.table.kind == "hub" else read_inputs(data, self.spec, quiet=True):
            self.names = dict(given.columns) | self.names
            renamed = {theirs: self.names[ours] for ours, theirs in given.columns.items()}
            row = _from_cells({renamed.get(name, name): value for name, value in given.cells.items()})
            if not is_empty(list(row.columns.values())):
                self.rows[self._is_more, given.place] = row

    def add(self, more: LoadedData, known: Sequence[_Text]) -> Table | None:
        """The rows of --unlabelled, less those that an earlier sheet has taken in."""
        groups, table = {text.group for text in known}, more.table
        is_new = np.array([group not in groups for group in table.column("_group")])
        self._is_more = True
        self.read(more, more.location)
        for place in np.array(list(table.column("_place")))[~is_new].tolist():
            self.rows.pop((True, place), None)
        return select(table, np.flatnonzero(is_new)) if is_new.any() else None

    def texts(self, table: Table, *, is_labelled: bool = False) -> list[_Text]:
        texts = []
        for cells in map(without_gaps, table):
            own = {name: cells[name] for name in self.spec.columns if name in cells}
            row = self.rows.setdefault((self._is_more, cells["_place"]), AuditRow(own))
            row.text, row.label = describe_input(cells, self.spec), cells.get("label", "")
            texts.append(_Text(row, cells["_group"], is_labelled))
        return texts

    def write(self, rows: Sequence[AuditRow], path: Path, added: Sequence[str], labels: Sequence[str]) -> None:
        label = self.names.get("label", "label")
        columns = dict.fromkeys(name for row in rows for name in row.columns)
        if "label_next" in added:
            columns.setdefault(label)
            rows = [_with_label_to_edit(row, label) for row in rows]
        names = column_names(columns, added)
        cells = [[*map(row.columns.get, names), *(getattr(row, name) for name in added)] for row in rows]
        choices = {list(names).index(label): labels} if label in names else {}
        write_sheet(path, [[*names.values(), *added], *cells], mark_utf8=True, choices=choices)


def _with_label_to_edit(row: AuditRow, column: str) -> AuditRow:
    """The sheet's labels are read from this one column, so any that the file has in another form go there by name."""
    cell = row.columns.get(column)
    if not row.text or not (is_blank(cell) or is_coded(cell)):
        return row
    return replace(row, columns={**row.columns, column: row.label or None})


def _from_cells(cells: dict[str, Any]) -> AuditRow:
    """What an earlier audit added is no column of the user's."""
    if not {"label_next", "label_reason"} <= cells.keys():
        is_sheet = cells.keys() >= set(_OF_LABELS)
        return AuditRow({name: value for name, value in cells.items() if not (is_sheet and name in _OF_LABELS)})
    return AuditRow(
        {name: value for name, value in cells.items() if name not in _OF_ROUNDS},
        label_next=round_number(cells["label_next"]) or None,
        label_round=round_number(cells.get("label_round")) or None,
        label_reason=as_text(cells["label_reason"] or ""),
    )


def _rate_labels(resolved: ResolvedRecipe, table: Table, texts: Sequence[_Text]) -> None:
    """By predictions made without the row. The tuned model has learned the wrong labels too, so its base is used."""
    recipe = resolved.recipe
    spec = objective_of(recipe).update_config(resolved.open_base(), rows_and_labels(table, None, resolved))
    task, config = open_task(recipe, spec), spec.config
    examples = Examples(table, recipe, task, seed=resolved.seed, scoring=False)
    if len(examples) * config.num_labels > MAX_ROWS_TIMES_LABELS:
        raise UserError(
            f"`audit` takes up to {MAX_ROWS_TIMES_LABELS:,} rows times labels. Give a part of the rows with --data."
        )
    each = list(examples)
    vectors = mean_vectors(load_for_use(task, resolved.device, announce=False), each, spec.pad_id, "Reading")
    if vectors is None:
        raise UserError(
            f"{spec.name} gives no vector for each token, which `audit` needs. Audit a run of another model."
        )
    labels, rows = np.array([example.label for example in each]), [texts[row] for row in examples.row_numbers()]
    # Copies of a text share a fold, so that they cannot vouch for each other.
    groups = np.array(examples.documents())
    for fold in folds(np.random.default_rng(resolved.seed).permutation(groups.max() + 1)[groups].tolist(), FOLDS):
        logits = fit_texts(vectors[~fold], labels[~fold], config).of_texts(vectors[fold], config)
        for at, shares in zip(np.flatnonzero(fold).tolist(), softmax(logits.astype(float), axis=1), strict=True):
            row, other = rows[at].row, np.delete(shares, labels[at]).max()
            row.label, row.suggested = config.id2label[labels[at]], config.id2label[shares.argmax()]
            row.suspicion = round(float(other / (other + shares[labels[at]])), 6)


def _shuffled(text: _Text, seed: int) -> str:
    """A key for a random order that stays as it is when rows are sorted, added or labelled."""
    return hashlib.sha256(f"{seed}/{text.group}".encode(errors="replace")).hexdigest()


def _choose(resolved: ResolvedRecipe, task: Task, parts: Sequence[tuple[Table, list[_Text]]], count: int) -> None:
    recipe, seed, config = resolved.recipe, resolved.seed, task.spec.config
    number = _close_round([text for _, texts in parts for text in texts]) + 1
    model = load_for_use(task, resolved.device, announce=False)
    if last_layer(model).bias is None:
        logger.info("`audit` chooses rows to label only with an encoder, such as that of `classify`.")
        return
    texts, examples = [], []
    for table, its_texts in parts:
        for at, example in input_examples(table, recipe, task, seed).items():
            texts.append(its_texts[at])
            examples.append(example)
    vectors = head_inputs(model, [*examples, *name_examples(recipe, task)], task.spec.pad_id, "Reading")
    logits = Linear.of(model).of_texts(vectors, config)
    options = GenerationOptions()
    for text, its_logits in zip(texts, torch.from_numpy(logits), strict=False):
        if not text.is_labelled:
            [answer] = task.of_logits(its_logits, vars(config), options)
            text.row.suggested, text.row.confidence = answer.output, answer.confidence

    # One row for each distinct text: a labelled one if there is any, or else one that was skipped.
    by_key: dict[str, int] = {}
    for at in sorted(range(len(texts)), key=lambda at: (not texts[at].is_labelled, not texts[at].row.label_reason)):
        by_key.setdefault(_shuffled(texts[at], seed), at)
    numbers = [by_key[key] for key in sorted(by_key)]
    drawn = list(_draw([texts[at] for at in numbers], (count + 2) // RANDOM_EVERY))
    numbers = [at for place, at in enumerate(numbers) if place < MOST_TEXTS or texts[at].row.label_reason]
    rows, means = [texts[at].row for at in numbers], vectors.means()
    pool = Pool(means[numbers], np.array([texts[at].is_labelled for at in numbers]), config.num_labels, seed)
    is_open = ~pool.is_labelled & np.array([not row.label_reason for row in rows])
    asked = [rows[at] for at in pool.to_label(is_open, _margins(logits[numbers], task), count - len(drawn))]
    for place, row in enumerate(drawn):
        asked.insert(RANDOM_EVERY * place + 2, row)
    for place, row in enumerate(asked, 1):
        row.label_next, row.label_round, row.label_reason = place, number, row.label_reason or "chosen"
    is_skipped = ~pool.is_labelled & np.array([row.label_reason == "skipped" for row in rows])
    for group, members in enumerate(pool.groups_without_label(means[len(texts) :], is_skipped), 1):
        for place, at in enumerate(members.tolist()):
            rows[at].label_group, rows[at].place_in_group = group, place


def _close_round(texts: Sequence[_Text]) -> int:
    """The number of the last round. Its empty rows were skipped if a later one has a label, and else not reached."""
    is_first = not any(text.row.label_reason for text in texts)
    reached = max((text.row.label_next or 0 for text in texts if text.is_labelled), default=0)
    for text in texts:
        row = text.row
        if is_first and text.is_labelled:
            row.label_reason = "given"
        elif row.label_next and not text.is_labelled:
            row.label_reason, row.label_round = "skipped" if row.label_next < reached else "", None
        row.label_next = None
    return max(text.row.label_round or 0 for text in texts)


def _draw(shuffled: Sequence[_Text], count: int) -> Iterator[AuditRow]:
    """The next unlabelled ones. A chosen row on the way is drawn too, or the sample would lack the hard rows."""
    for text in shuffled:
        if not count:
            return
        if text.row.label_reason not in (*FAIR_REASONS, "skipped"):
            text.row.label_reason = "random"
            if not text.is_labelled:
                count -= 1
                yield text.row


def _margins(logits: np.ndarray, task: Task) -> np.ndarray:
    """How far each answer is from changing."""
    config = task.spec.config
    if label_map.is_multilabel(config):
        thresholds = [getattr(config, "thresholds", {}).get(name, 0.5) for name in config.id2label.values()]
        return np.asarray(np.abs(logits - logit(thresholds)).min(1))
    second, first = np.sort(softmax(logits, axis=1))[:, -2:].T
    return np.asarray(first - second)
