"""Asks a model general questions before and after tuning."""

import dataclasses
import re
from functools import partial

from transformers import PreTrainedModel

from hfrecipes.evaluate.bootstrap import compare_stats
from hfrecipes.evaluate.scores import Score
from hfrecipes.generate.engine import TorchEngine, greedy_config
from hfrecipes.metrics.stats import MetricStats
from hfrecipes.modeling.prompts import Prompter
from hfrecipes.recipe.catalog import bundled_rows
from hfrecipes.runs.writing import Json
from hfrecipes.tasks.base import Task

QUESTIONS = "general.jsonl"
ANSWER_TOKENS = 24
GENERAL_TOKENS = 3000
"""The questions take about as long as a pass over so many."""


def with_general_knowledge(score: Score, model: PreTrainedModel, task: Task) -> Score:
    """Adds which questions a pretrained writer answers rightly, in its own words.

    The likelihood of a given answer would miss a model that still knows a fact and no longer says it.
    """
    spec, prompter = task.spec, task.prompter
    if not prompter or spec.has_own_vocabulary:
        return score
    rows = bundled_rows(QUESTIONS)
    prompts = [_prompt(prompter, row["question"]) for row in rows]
    engine = TorchEngine(model.eval(), spec)
    if engine.room_for_output(max(prompts, key=len), ANSWER_TOKENS) < ANSWER_TOKENS:
        return score

    def has_answered(answers: list[str], ids: list[int]) -> bool:
        """One token later, since that may go on with a number."""
        return all(gives_answer(spec.detokenize(each), answers) for each in (ids[:-1], ids))

    stops = [partial(has_answered, row["answers"]) for row in rows]
    said = map(spec.detokenize, engine.generate(prompts, greedy_config(engine, ANSWER_TOKENS), stops))
    right = [float(gives_answer(text, row["answers"])) for text, row in zip(said, rows, strict=True)]
    stats = MetricStats.of_means("accuracy", right, [1.0] * len(right), list(range(len(right))))
    return dataclasses.replace(score, tallies=score.tallies | {"general": dataclasses.asdict(stats)})


def _prompt(prompter: Prompter, question: str) -> list[int]:
    if prompter.chat or prompter.spec.is_encoder_decoder:
        return prompter.prompt(question) + prompter.lead()
    return prompter.spec.wrapping[0] + prompter.spec.tokenize(f"Question: {question}\nAnswer:")


def gives_answer(text: str, answers: list[str]) -> bool:
    """Whether a word starts with one of them, so that plurals count. A number must be whole."""
    return any(re.search(rf"\b{re.escape(answer)}(?!\d)", text, re.IGNORECASE) for answer in answers)


def forgetting(base: Score, tuned: Score, seed: int) -> Json | None:
    before, after = base.stats("general"), tuned.stats("general")
    if not (before and after and len(before.counts) == len(after.counts)):
        return None
    return {"base": before.value, "tuned": after.value, **dataclasses.asdict(compare_stats(before, after, seed))}
