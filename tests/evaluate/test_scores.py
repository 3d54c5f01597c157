"""What an evaluator is asked, and what a subclass's `predict` does to scores and streams."""

import json
from dataclasses import replace

import numpy as np
import pytest

from hfrecipes import UserError
from hfrecipes.evaluate.baselines import with_output_baselines
from hfrecipes.evaluate.scores import score
from hfrecipes.generate.batches import Conversation, Generator
from hfrecipes.generate.engine import TorchEngine
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.objectives import Chat, Embed, Prediction, TextToText
from hfrecipes.tasks.dataset import Examples
from hfrecipes.tasks.objective import open_task
from tests.tasks.helpers import model_for, plan_for

PAIRS = [{"source": f"the {word} ran", "target": word} for word in ("dog", "cat", "horse")]
SEARCHES = [{"query": f"where is {number}", "passage": f"here is {number}"} for number in range(4)]


def scored_by(objective, plan):
    recipe = replace(plan.recipe, objective=objective)
    return plan.scored.under(recipe, open_task(recipe, plan.spec))


@pytest.fixture(scope="module")
def writer(tiny_model):
    plan = plan_for("text2text", PAIRS, **{"model.name": tiny_model("llama")})
    return plan, model_for(plan).eval()


def test_a_users_primary_metric_runs_once_on_each_output(writer):
    (plan, model), calls = writer, []

    def letters(output, row):
        calls.append(output)
        return len(output)

    scores = score(model, scored_by(TextToText(metrics=[letters]), plan), "")
    assert calls == [*scores.outputs, *(row["source"] for row in PAIRS)]  # The last are the input copied out.
    assert scores.stats().value == scores.metrics["letters"] == np.mean([len(each) for each in scores.outputs])


def test_a_users_metric_gets_its_baselines_where_the_verdict_is_on_the_loss(writer):
    def is_right(output, row):
        return output == row["target"]

    plan, model = writer
    scored = scored_by(TextToText(metrics=[is_right], primary_metric="loss"), plan)
    base = with_output_baselines(score(model, scored, ""), model, replace(plan.splits, scored=scored))
    assert base.stats() is None
    assert base.metrics["nearest_is_right"] == 1 and "few_shot_is_right" in base.metrics


def test_a_table_with_no_rows_has_no_examples(writer):
    plan, _ = writer
    table = replace(plan.scored.table, rows=plan.scored.table.rows.select([]))
    examples = Examples(table, plan.recipe, plan.task, seed=0, scoring=True)
    assert (len(examples), examples.documents(), list(examples.mapped_rows())) == (0, [], [])


def test_a_search_is_scored_on_the_vectors_that_predict_gives(tiny_model):
    class ByNumber(Embed):
        def predict(self, model, spec, rows, options):
            for row in rows:
                number = int(row["query"][-1])
                # The first query points at the second passage, and only a little at its own.
                vector = [0.1, 1, 0, 0] if row["query"] == "where is 0" else np.eye(4)[number].tolist()
                yield [Prediction(json.dumps(vector))]

    class InWords(Embed):
        def predict(self, model, spec, rows, options):
            return [[Prediction("a vector")]] * len(rows)

    plan = plan_for("embed", SEARCHES, **{"model.name": tiny_model("bert")})
    model = model_for(plan).eval()
    scores = score(model, scored_by(ByNumber(), plan), "", samples=True)
    assert scores.metrics["mrr"] == (1 / 2 + 3) / 4
    (mistake,) = scores.errors["mistakes"]
    assert mistake["passages"][:2] == [
        {"text": "here is 1", "is_right": False},
        {"text": "here is 0", "is_right": True},
    ]
    with pytest.raises(UserError, match="as a JSON list of numbers"):
        score(model, scored_by(InWords(), plan), "")


def test_nothing_is_streamed_that_a_users_predict_has_not_seen(tiny_model):
    class Withheld(Chat):
        def predict(self, model, spec, rows, options):
            return [[Prediction("(withheld)")] for _ in super().predict(model, spec, rows, options)]

    rows = [{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}]
    plan, pieces = plan_for("chat", rows, **{"model.name": tiny_model("llama", chat=True)}), []
    scored, engine = scored_by(Withheld(), plan), TorchEngine(model_for(plan).eval(), plan.spec)
    generator = Generator(scored.recipe, plan.spec, scored.task, lambda: engine)
    Conversation(generator, GenerationOptions(max_new_tokens=5)).say("Hi", pieces.append)
    assert pieces == ["(withheld)"]
