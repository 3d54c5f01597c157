import csv
import itertools
import json

import pytest
import transformers as tf

import hfrecipes
from hfrecipes import Pretrained
from hfrecipes.data.table import read_table
from hfrecipes.modeling.opening import open_model
from hfrecipes.objectives import Chat
from hfrecipes.recipe.catalog import find_recipe, load_recipe
from tests import tiny

TURNS = ["Be brief.", "Is the dog in?", "The dog is in.", "The dog is in.", "Yes, the dog is in."]
ROLES = ["system", "user", "assistant", "user", "assistant"]
MESSAGES = [{"role": role, "content": text} for role, text in zip(ROLES, TURNS, strict=True)]
# Like Qwen 3's, this one writes the last answer differently from the earlier ones.
REWRITING = tiny.CHAT_TEMPLATE.replace(
    "{{ m.content }}", "{{ 'so ' * (loop.last and m.role == 'assistant') }}{{ m.content }}"
)
NO_END = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n{% endfor %}{{ 'assistant:\n' * add_generation_prompt }}"
)


def encoded(folder, template, **settings):
    spec, objective = open_model(Pretrained(folder)), Chat(**settings)
    spec.tokenizer.chat_template = template
    objective.model_class(spec)
    result = objective.encode({"messages": MESSAGES}, spec, scoring=False)
    scored = [
        spec.tokenizer.decode(list(run))
        for example in result.examples
        for is_scored, run in itertools.groupby(example["labels"], lambda label: label != -100)
        if is_scored
    ]
    return spec, result, scored


@pytest.mark.parametrize(
    ("template", "shape", "examples"),
    [
        (tiny.CHAT_TEMPLATE, "{}<|done|>", 1),
        (REWRITING, "so {}<|done|>", 2),
        (NO_END, "{}</s>", 2),
        (None, "{}</s>", 1),
    ],
)
def test_only_the_assistants_turns_are_scored(template, shape, examples, tiny_model):
    spec, result, scored = encoded(tiny_model("llama"), template)
    assert scored == [shape.format(TURNS[2]), shape.format(TURNS[4])]
    assert len(result.examples) == examples
    prompt = spec.tokenizer.apply_chat_template(MESSAGES[:4], add_generation_prompt=True, return_dict=False)
    assert result.examples[-1]["input_ids"][: len(prompt)] == prompt
    assert prompt.count(spec.tokenizer.bos_token_id) == (template != NO_END)


def test_a_conversation_beyond_the_window_loses_old_context_and_no_reply(tiny_model):
    whole = len(encoded(tiny_model("llama"), tiny.CHAT_TEMPLATE)[1].examples[0]["input_ids"])
    spec, result, scored = encoded(tiny_model("llama"), tiny.CHAT_TEMPLATE, max_length=whole - 1)
    assert (scored, result.truncated) == ([f"{TURNS[2]}<|done|>", f"{TURNS[4]}<|done|>"], True)
    last = spec.tokenizer.decode(result.examples[-1]["input_ids"])
    assert (TURNS[0] in last, TURNS[1] in last) == (True, False)


@pytest.mark.parametrize("chat", [True, False])
@pytest.mark.slow_except("True")
def test_the_tuned_model_stops_by_itself(chat, tiny_model, tmp_path):
    rows, settings = [{"messages": MESSAGES}] * 2, {"max_steps": 60, "learning_rate": 2e-2, "disable_tqdm": True}
    model = tiny_model("llama", chat=chat)
    run = hfrecipes.run("chat", rows, eval_data=rows, model=model, output=tmp_path / "run", **settings)
    answers = run.generate([{"messages": MESSAGES[:2]}, {"messages": MESSAGES}])
    assert [(each.output, each.status) for each in answers] == [(TURNS[2], "ok"), (TURNS[4], "ok")]
    assert (
        tf.pipeline("text-generation", run.path / "model")(MESSAGES[:4], do_sample=False)[0]["generated_text"]
        == MESSAGES
    )


def test_conversations_are_read_in_their_usual_layouts(tmp_path):
    spec = load_recipe(find_recipe("chat")).recipe.data
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    sharegpt = [{"from": names[turn["role"]], "value": turn["content"]} for turn in MESSAGES]
    parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in MESSAGES]
    tool = [*MESSAGES[:2], {"role": "assistant", "content": None, "tool_calls": [{"name": "look"}]}]
    cells = [MESSAGES, sharegpt, parts, tool, "hello"]
    tiny.write_rows(tmp_path / "a.jsonl", [{"conversations": cell} for cell in cells])
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["id", "messages"], *enumerate([json.dumps(MESSAGES), *map(str, cells[1:])])])
    for name in ("a.jsonl", "a.csv"):
        table = read_table(tmp_path / name, spec)
        assert list(table.rows["messages"])[:3] == [MESSAGES] * 3
        assert (table.read, sum(table.dropped.values())) == (5, 1)
