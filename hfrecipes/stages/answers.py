"""Turns inputs that have no answer into training rows, with a teacher's answers that pass the recipe's checks."""

import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
from datasets import Dataset

from hfrecipes.data.cells import group_of
from hfrecipes.data.overlap import near_duplicates
from hfrecipes.data.records import counted
from hfrecipes.data.spec import Data, Row
from hfrecipes.data.split import select
from hfrecipes.data.store import digest
from hfrecipes.data.table import Table, schema_of
from hfrecipes.errors import UserError
from hfrecipes.evaluate.baselines import SEARCHED_ROWS, nearest_shots, with_outputs
from hfrecipes.evaluate.scores import Score, Splits
from hfrecipes.modeling.prompts import Shot
from hfrecipes.runs.folder import RunFolder
from hfrecipes.runs.writing import Json
from hfrecipes.stages.endpoint import Question, Reply
from hfrecipes.stages.teacher import Cost, Teacher
from hfrecipes.tasks import label_map
from hfrecipes.tasks.answers import AnswerForm, Rejected, answer_form
from hfrecipes.tasks.dataset import Examples, preview_rows, without_gaps
from hfrecipes.tasks.evaluator import Baseline, Case

logger = logging.getLogger("hfrecipes")

TRIAL_ROWS = 32
"""If none of so many answers passes, no more are paid for."""
ANSWERS = "answers.jsonl"


def new_inputs(
    inputs: Table, train: Table | None, held_out: Sequence[Table], data: Data, most: int | None = None
) -> Table:
    """Less those that repeat one another or a training row, and those that are like a held-out row.

    The first `most` in an order that follows from the texts alone, so that another run asks about the same ones.
    """
    rows = [_question_of(row, data) for row in inputs]
    held = [row for table in held_out for row in table]
    texts = [_input_text(row, data) for row in (*held, *rows)]
    keys: Sequence[object] = texts
    if data.columns[data.input_columns[0]] not in (list, dict):  # One other keyword or fact makes another input.
        keys = near_duplicates(texts, len(texts)).tolist()
    barred = {*keys[: len(held)], *(row["_group"] for row in held)} - {""}
    trained = {_input_text(row, data) for row in train} if train else set()
    new = {
        digest(text): row
        for row, text, key in zip(rows, texts[len(held) :], keys[len(held) :], strict=True)
        if not (text in trained or key in barred or row["_group"] in barred)
    }
    if len(new) < len(rows):
        logger.info(f"Left out: {counted(len(rows) - len(new), 'unlabelled row')} like a labelled or an earlier one.")
    if most and len(new) > most:
        logger.info(f"The teacher answers {most:,} of the {len(new):,} rows. For more, set teacher.max_rows.")
    return with_rows(select(inputs, np.arange(0)), [new[key] for key in sorted(new)[:most]], data)


def questions_of(table: Table, data: Data) -> Table:
    if not data.is_conversation:
        return table
    return with_rows(select(table, np.arange(0)), [_question_of(row, data) for row in table], data)


def _question_of(row: Row, data: Data) -> Row:
    """A conversation ends with its last question."""
    if not data.is_conversation:
        return row
    turns = row[data.input_columns[0]]
    last = max((at for at, turn in enumerate(turns) if turn["role"].startswith("user")), default=0)
    return row | {data.input_columns[0]: turns[: last + 1]}


def _input_text(row: Row, data: Data) -> str:
    column = data.input_columns[0]
    value = row.get("prompt") or row.get(column) or ""
    if data.is_conversation:
        value = _question_of(row, data)[column][-1]["content"]
    if isinstance(value, list):
        return group_of(value)
    return " ".join(f"{value} {row.get('text_pair') or ''}".casefold().split())


def with_rows(table: Table, rows: Sequence[Row], data: Data) -> Table:
    """The table, and after it the rows."""
    present = {name for row in rows for name in row}
    added = pa.Table.from_pylist(list(rows), pa.schema(each for each in schema_of(data) if each.name in present))
    joined = pa.concat_tables([table.rows.with_format("arrow")[:], added], promote_options="default")
    return replace(table, rows=Dataset(joined.replace_schema_metadata()))


def mapped(table: Table, form: AnswerForm, seed: int) -> Iterator[Row]:
    """The mapped rows, each with its own cells under `_cells`."""
    for cells, row in zip(table, preview_rows(table, form.recipe, seed), strict=True):
        drawn = {name: row[name] for name in form.recipe.data.input_columns if name in row and not cells.get(name)}
        yield row | {"_cells": cells | drawn}


def answered_row(form: AnswerForm, row: Row, reply: str) -> Row:
    """One of `mapped` as a row to train on. Raises `Rejected`."""
    cells = row["_cells"] | {form.column: form.cell(form.checked(reply, row), row)}
    if form.recipe.map(without_gaps(cells)).get("target") not in (None, cells[form.column]):
        raise Rejected("the recipe's mapper would change it")
    return cells


@dataclass(frozen=True)
class Answers:
    rows: list[Row]
    lines: list[Json]
    """For `answers.jsonl`."""

    @property
    def dropped(self) -> dict[str, int]:
        return dict(Counter(line["dropped"] for line in self.lines if line["dropped"]))

    def record(self, folder: RunFolder) -> None:
        folder.write_lines(ANSWERS, self.lines)
        folder.update_metrics(teacher={"asked": len(self.lines), "kept": len(self.rows), "dropped": self.dropped})


@dataclass(frozen=True)
class Lesson:
    """What a teacher is to answer."""

    teacher: Teacher
    form: AnswerForm
    inputs: Table
    seed: int
    labelled: Examples | None = None
    """The user's training rows, of which a prompted teacher is shown the nearest."""

    @classmethod
    def of(cls, teacher: Teacher, unlabelled: Table, splits: Splits) -> "Lesson":
        train, held_out = splits.train, [splits.validation.table, splits.scored.table]
        inputs = new_inputs(unlabelled, train.table, held_out, train.recipe.data, teacher.max_rows)
        return cls(teacher, answer_form(train.recipe, train.spec), inputs, train.seed, train)

    @cached_property
    def _shots(self) -> list[Shot]:
        if not self.labelled:
            return []
        cases = self.labelled.task.evaluator.cases(itertools.islice(self.labelled.mapped_rows(), SEARCHED_ROWS))
        answers = (case.references[0] if case.references else str(case.row["label"]) for case in cases)
        return [Shot(self.form.question(case.row), each or "none") for case, each in zip(cases, answers, strict=True)]

    def _questions(self, rows: Sequence[Row]) -> list[Question]:
        shots: list[list[Shot]] = [[] for _ in rows]
        if rows and self._shots and self.teacher.model.is_prompted:
            shots = nearest_shots([self.form.question(row) for row in rows], self._shots)
        return [self.teacher.question(self.form, row, own[::-1]) for row, own in zip(rows, shots, strict=True)]

    def _ask(self, questions: Sequence[Question]) -> list[Reply]:
        return self.teacher.ask(questions, hidden=bool(self.form.recipe.training.get("disable_tqdm")))

    def _cases(self, scored: Examples) -> list[Case]:
        if not (scored.task.evaluator.needs_outputs or scored.task.evaluator.has_labels):
            return []  # No metric would read the answers.
        table = select(scored.table, np.array(scored.stats.kept, int))
        return scored.task.evaluator.cases(mapped(table, self.form, self.seed))

    def cost(self, scored: Examples | None) -> Cost:
        rows = list(mapped(self.inputs, self.form, self.seed))
        rows += [case.row for case in self._cases(scored)] if scored else []
        return self.teacher.cost(self._questions(rows), self._shots)

    def answers(self) -> Answers:
        rows, answers = list(mapped(self.inputs, self.form, self.seed)), Answers([], [])
        questions = self._questions(rows)
        for part in (slice(TRIAL_ROWS), slice(TRIAL_ROWS, None)):
            for row, question, reply in zip(rows[part], questions[part], self._ask(questions[part]), strict=True):
                line = {"input": self.form.question(row), "reply": reply.text, "dropped": reply.fault}
                try:
                    if not reply.fault:
                        answers.rows.append(answered_row(self.form, row, reply.text))
                except Rejected as rejection:
                    line["dropped"] = str(rejection)
                answers.lines.append(line | {"fault": reply.fault, "key": question.key})
            if rows and not answers.rows:
                first = answers.lines[0]
                raise UserError(
                    f"None of the teacher's first {len(answers.lines)} answers can be used. For {rows[0]['_place']} it "
                    f"gave {first['reply'][:300]!r}, and {first['dropped']}. "
                    f"Choose another teacher. To ask this one anew, delete {self.teacher.path}."
                )
        for reason, count in answers.dropped.items():
            logger.warning(f"Dropped {count:,} of the teacher's {len(rows):,} answers: {reason}.")
        return answers

    def with_score(self, base: Score, scored: Examples) -> Score:
        """The base's score, with the teacher's on the same rows. An answer that cannot be read scores as empty."""
        cases, evaluator = self._cases(scored), scored.task.evaluator
        replies = self._ask(self._questions([case.row for case in cases]))
        outputs = [self._output(reply, case.row) for reply, case in zip(replies, cases, strict=True)]
        if evaluator.needs_outputs:
            base = with_outputs(base, [Baseline("teacher", "", outputs)], scored)
        if evaluator.has_classes:
            name = "accuracy"
            sums = [float(case.references == [output]) for case, output in zip(cases, outputs, strict=True)]
        elif evaluator.has_labels and label_map.is_regression(scored.spec.config):
            said = [label_map.as_quantity(each) if each else scored.spec.config.usual_label for each in outputs]
            name, sums = "loss", ((np.array(said) - [each.label for each in scored]) ** 2).tolist()
        else:
            return base
        metrics = base.metrics | {f"teacher_{name}": float(np.mean(sums))}
        return replace(base, metrics=metrics, sums=base.sums | {f"teacher_{name}": sums})

    def _output(self, reply: Reply, row: Row) -> str:
        try:
            return "" if reply.fault else self.form.read(reply.text, row)
        except Rejected:
            return ""
