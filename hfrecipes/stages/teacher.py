"""Asks a teacher, which is an endpoint or a model on this machine, and stores each reply as it comes."""

import json
import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from hfrecipes import ranks
from hfrecipes.data.inputs import InputRow
from hfrecipes.data.spec import Row
from hfrecipes.data.store import cache_folder, digest
from hfrecipes.errors import writing_to
from hfrecipes.generate.batches import Generator
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.modeling.prompts import Shot
from hfrecipes.recipe.settings import settings_of
from hfrecipes.runs.writing import Json
from hfrecipes.stages.endpoint import CUT_OFF, REFUSED, Endpoint, Question, Reply
from hfrecipes.tasks.answers import AnswerForm
from hfrecipes.terminal import progress_bar

logger = logging.getLogger("hfrecipes")

MOST_WRITTEN, MOST_LABELLED = 2000, 50_000
"""`teacher.max_rows` for an endpoint or a model that writes, and for a classifier or a tagger on this machine."""
BYTES_A_TOKEN = 4
_FAULTS = {"cut_off": CUT_OFF, "refused": REFUSED}


@dataclass(frozen=True)
class LocalTeacher:
    generator: Generator
    is_prompted: bool = False
    """Whether it is a chat model that is told the task, as an endpoint is."""

    @property
    def identity(self) -> object:
        settings = settings_of(self.generator.recipe)
        objective = {key: value for key, value in settings.items() if key.startswith("objective.")}
        return self.generator.spec.identity(), objective

    def ask(self, questions: Sequence[Question], keep: Callable[[Question, Reply], None]) -> None:
        rows = ({"messages": each.messages} if self.is_prompted else each.row for each in questions)
        generator, options = self.generator, GenerationOptions(seed=0)
        if self.is_prompted:
            options = replace(options, temperature=0)
        batches = generator.batches((InputRow({}, row, "a row", None) for row in rows), options)
        for question, said in zip(questions, (each for batch in batches for each in batch), strict=True):
            keep(question, Reply(said.note if said.status == "refused" else said.output, _FAULTS.get(said.status, "")))


@dataclass(frozen=True)
class Cost:
    """Of the replies that are not stored yet. Tokens are estimated from bytes."""

    requests: int
    stored: int
    input_tokens: int
    output_tokens: int | None
    """By the labelled rows' answers, if there are any."""

    def as_json(self) -> Json:
        return {"teacher": asdict(self)}

    def __str__(self) -> str:
        output = "" if self.output_tokens is None else f" and {self.output_tokens:,} out"
        asked = f"{self.requests:,} requests, of about {self.input_tokens:,} tokens in{output}"
        return f"The teacher gets {asked}. {self.stored:,} more answers are stored already."


class Teacher:
    """Its replies are in a file of the cache, which is never cleared, so that no run pays for one twice."""

    def __init__(
        self, model: Endpoint | LocalTeacher, max_rows: int | None, of_run: Sequence[Row] | None = None
    ) -> None:
        """`of_run` are a resumed run's own answers, which hold wherever it is resumed. A new run has None."""
        self.model, self.path = model, Path(cache_folder(), f"answers-{digest(model.identity)}.jsonl")
        if isinstance(model, Endpoint) and of_run is None:
            ranks.on_main(partial(_set_aside_if_replaced, model, self.path))
        is_slow = isinstance(model, Endpoint) or model.generator.predictor.writes_text
        self.max_rows = max_rows or (MOST_WRITTEN if is_slow else MOST_LABELLED)
        self.replies: dict[str, Reply] = {}
        for line in self.path.read_bytes().splitlines() if self.path.exists() else ():
            with suppress(ValueError):  # A kill cut it short.
                key, *reply = json.loads(line)
                self.replies[key] = Reply(*reply)
        self.replies |= {each["key"]: Reply(each["reply"], each["fault"]) for each in of_run or ()}

    def question(self, form: AnswerForm, row: Row, shots: Sequence[Shot]) -> Question:
        """A model that was trained on the task has a mapper of its own, so it gets texts as the file has them."""
        names = (name for name in (*form.recipe.data.input_columns, "prompt") if name in row)
        inputs = {name: cell if isinstance(cell := row["_cells"].get(name), str) else row[name] for name in names}
        messages = form.messages(row, shots)
        return Question(digest(messages, None if self.model.is_prompted else inputs), inputs, messages)

    def _unanswered(self, questions: Sequence[Question]) -> list[Question]:
        return list({each.key: each for each in questions if each.key not in self.replies}.values())

    def cost(self, questions: Sequence[Question], shots: Sequence[Shot]) -> Cost:
        new = self._unanswered(questions)
        sent = (each.messages if self.model.is_prompted else each.messages[-1:] for each in new)
        read = sum(len(turn["content"].encode()) for turns in sent for turn in turns) // BYTES_A_TOKEN
        answers = sum(len(shot.answer.encode()) // BYTES_A_TOKEN + 1 for shot in shots)
        stored = len({each.key for each in questions}) - len(new)
        return Cost(len(new), stored, read, answers * len(new) // len(shots) if shots else None)

    def ask(self, questions: Sequence[Question], *, hidden: bool) -> list[Reply]:
        self.replies |= ranks.on_main(partial(self._ask, self._unanswered(questions), hidden))
        return [self.replies[each.key] for each in questions]

    def _ask(self, questions: Sequence[Question], hidden: bool) -> dict[str, Reply]:
        replies, lock = dict[str, Reply](), threading.Lock()

        def keep(question: Question, reply: Reply) -> None:
            with lock, writing_to(self.path.parent), self.path.open("a", encoding="utf-8") as file:
                replies[question.key] = reply
                bar.update()
                if reply.fault != REFUSED:  # That costs nothing, and its cause may be mended.
                    file.write("\n" + json.dumps([question.key, *reply]))

        with progress_bar("Teacher", len(questions), hidden=hidden or not questions) as bar:
            self.model.ask(questions, keep)
        return replies


def _set_aside_if_replaced(endpoint: Endpoint, answers: Path) -> None:
    """A name may come to stand for another model, as when a teacher is trained again."""
    stamp, created = answers.with_suffix(".created"), endpoint.created()
    with writing_to(answers.parent):
        if created and answers.exists() and stamp.exists() and stamp.read_text() != created:
            time.sleep(1)  # llama.cpp and vLLM give the time of the request.
            if endpoint.created() == created:
                logger.info(f"{endpoint.model} is another model than before, so it is asked anew.")
                answers.replace(answers.with_suffix(".replaced"))
        if created:
            stamp.write_text(created)
