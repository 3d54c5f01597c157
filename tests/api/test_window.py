"""A writer's default window follows its rows."""

import pytest

from hfrecipes.api import window
from tests.tasks.helpers import plan_for

LONG = " ".join(f"word{at}" for at in range(900))
ROWS = {
    "chat": lambda text: {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "Yes."}]},
    "prefer": lambda text: {"prompt": text, "chosen": "Yes.", "rejected": "No."},
    "text2text": lambda text: {"source": "Count.", "target": text},
}


def plan_with_a_long_row(recipe, tiny_model, **settings):
    model = tiny_model("llama", chat=True, max_position_embeddings=32768)
    return plan_for(recipe, [ROWS[recipe](text) for text in ("One", "Two", LONG)], **{"model.name": model}, **settings)


@pytest.mark.parametrize("recipe", ROWS)
def test_no_row_is_cut_or_dropped_that_the_model_could_read(recipe, tiny_model):
    plan = plan_with_a_long_row(recipe, tiny_model)
    needed = len(plan.spec.tokenize(LONG))
    assert 2048 < needed < plan.chosen["objective.max_length"] == plan.task.window < 2 * needed + 100
    assert (len(plan.train.stats.kept), plan.train.stats.truncated) == (3, 0)


def test_a_window_that_was_set_stays_and_so_does_one_that_fills_the_memory(tiny_model, monkeypatch):
    assert plan_with_a_long_row("text2text", tiny_model, **{"objective.max_length": 64}).train.stats.longest == 64
    monkeypatch.setattr(window, "total_memory", lambda device: 2**30)
    assert plan_with_a_long_row("text2text", tiny_model).train.stats.longest == 2048


def test_it_grows_only_as_far_as_a_teacher_can_read(tiny_model):
    teacher = tiny_model("llama", chat=True, max_position_embeddings=2100)
    plan = plan_with_a_long_row("text2text", tiny_model, **{"teacher.name": str(teacher)})
    assert plan.teacher.task.spec.positions == plan.train.stats.longest == 2100
