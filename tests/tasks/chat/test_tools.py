"""Tool calls: read in each layout, learned through the template, scored, and served."""

import json

import pytest
import transformers as tf

import hfrecipes
from hfrecipes.data.records import Reading
from hfrecipes.data.table import read_table
from hfrecipes.export.catalog import FORMATS
from hfrecipes.modeling.conversation import chat_format
from hfrecipes.modeling.tool_calls import ToolCall, as_output
from hfrecipes.tasks.chat.metrics import ReplyEvaluator
from tests import tiny
from tests.serve.test_serve import serving
from tests.tasks.helpers import plan_for

FUNCTION = {"name": "ask", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"city": "12", "days": 3, "units": ["°C"]}


def call(name="ask", **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def conversation(calls, result="rain", reply="It rains.", asked="Weather?"):
    turns = [{"role": "user", "content": asked}, {"role": "assistant", "content": "", "tool_calls": calls}]
    return {
        "tools": TOOLS,
        "messages": [*turns, {"role": "tool", "content": result}, {"role": "assistant", "content": reply}],
    }


def template(each_call, before="", after=""):
    calls = before + "{% for call in m.tool_calls %}{% set f = call.function %}" + each_call + "{% endfor %}" + after
    head = "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|done|>\n{% endif %}"
    return head + tiny.CHAT_TEMPLATE.replace(
        "{{ m.content }}", "{{ m.content }}{% if m.tool_calls %}" + calls + "{% endif %}"
    )


TEMPLATES = {
    "none": tiny.CHAT_TEMPLATE,
    "tagged JSON": template('<call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</call>'),
    "bare JSON": template('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
    "a list": template("{{ f | tojson }}{{ '' if loop.last else ', ' }}", "<mask>[", "]"),
    "name first": template("<mask>{{ f.name }}<pad>{{ f.arguments | tojson }}"),
    "tags": template(
        "<function={{ f.name }}>{{ '\\n' }}{% for key, value in f.arguments.items() %}<parameter={{ key }}>\n"
        "{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}</function>"
    ),
    "unreadable": template(
        "{{ f.name }}({% for key, value in f.arguments.items() %}{{ key }}={{ value }},{% endfor %})"
    ),
}


def chat_plan(rows, tmp_path, chat_template=tiny.CHAT_TEMPLATE):
    folder = tiny.save_model("llama", tmp_path / "model", max_position_embeddings=1024)
    (tmp_path / "model" / "chat_template.jinja").write_text(chat_template)
    return plan_for("chat", rows, **{"model.name": folder})


@pytest.mark.parametrize("name", TEMPLATES)
def test_calls_are_learned_and_read_back_and_results_are_not_learned(name, tmp_path):
    row = conversation([call(**ARGUMENTS), call("stop")])
    plan = chat_plan([row], tmp_path, TEMPLATES[name])
    spec, (example,) = plan.spec, [plan.train[at] for at in range(len(plan.train))]
    assert (spec.tokenizer.chat_template == TEMPLATES[name]) == (name not in ("none", "unreadable"))
    whole = spec.tokenizer.apply_chat_template(row["messages"], tools=TOOLS, tokenize=False)
    assert spec.spell(example.input_ids) == whole.rstrip()
    learned = [label for label in example.labels if label != -100]
    end, history = learned.index(chat_format(spec).end_id), next(plan.train.mapped_rows())["messages"]
    assert chat_format(spec).read_calls(learned[:end], history) == ("", [("ask", ARGUMENTS), ("stop", {})])
    assert spec.spell(learned[end + 1 :]) == "It rains.<|done|>"
    assert not plan.train.stats.warned


def test_each_layout_gives_the_same_conversation(tmp_path):
    plain = conversation([call(city="Rome")])
    function = {"name": "ask", "arguments": '{"city": "Rome"}'}
    asked, _, result, reply = plain["messages"]
    others = [
        {
            "tools": json.dumps([FUNCTION]),
            "messages": [
                asked,
                {"role": "assistant", "content": None, "tool_calls": [{"function": function}]},
                result,
                reply,
            ],
        },
        {
            "functions": [FUNCTION],
            "messages": [asked, {"role": "assistant", "function_call": function}, result | {"role": "function"}, reply],
        },
        {
            "tools": TOOLS,
            "messages": [
                asked,
                {"from": "function_call", "value": json.dumps(function)},
                {"from": "observation", "value": "rain"},
                reply,
            ],
        },
        conversation([call(city="Rome", other=None)]),
    ]
    plan = chat_plan([plain], tmp_path)
    stored = [read_table([row], plan.recipe.data).rows[0]["messages"] for row in [plain, *others]]
    assert stored == [stored[0]] * 5
    assert read_table([{"messages": stored[0]}], plan.recipe.data).rows[0]["messages"] == stored[0]
    earlier = read_table([plain, {"messages": [asked, reply]}], plan.recipe.data, reading=Reading(3))
    assert earlier.dropped == {"the conversation has a tool call": 1}


def test_the_tool_and_its_arguments_are_scored_apart():
    greeting = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    offer = {"role": "system", "content": "", "tools": TOOLS}
    rows = [{"messages": [offer, *conversation([call(city="Rome", days=2)])["messages"]]}] * 3 + [
        {"messages": [offer, *greeting]}
    ]
    said = [("ask", {"days": 2.0, "city": "Rome"}), ("ask", {"city": "Oslo"}), ("other", {})]
    outputs = [text for each in said for text in (as_output("", [ToolCall(*each)]), "It rains.")] + ["Hello"]
    metric = ReplyEvaluator(wanted=["exact_match"])
    assert metric.score_outputs(metric.cases(rows), outputs).metrics == {
        "tool_match": 0.75,
        "call_match": 0.5,
        "exact_match": 1,
    }


@pytest.mark.slow
def test_the_openai_client_completes_a_round_trip(tiny_model, tmp_path):
    rows = [conversation([call(city="Rome")], *each) for each in (("rain", "It rains."), ("sun", "It is dry."))]
    settings = {"max_steps": 100, "learning_rate": 1e-2, "disable_tqdm": True, "eval_strategy": "no"}
    run = hfrecipes.run(
        "chat", rows, eval_data=rows, model=tiny_model("llama", chat=True), output=tmp_path / "run", **settings
    )
    assert (run.metrics["verdict"]["metric"], run.metrics["tuned"]["call_match"]) == ("call_match", 1)
    messages = rows[0]["messages"][:1]
    with serving(run) as served:
        (choice,) = served.chat(messages, tools=TOOLS).choices
        (made,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content, made.function.name) == ("tool_calls", None, "ask")
        assert json.loads(made.function.arguments) == {"city": "Rome"}
        with served.client.chat.completions.stream(model="any", messages=messages, tools=TOOLS) as stream:
            (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
        assert streamed.function.arguments == made.function.arguments
        result = {"role": "tool", "tool_call_id": made.id, "content": "sun"}
        assert served.chat([*messages, choice.message, result], tools=TOOLS).choices[0].message.content == "It is dry."
    exported = tf.AutoTokenizer.from_pretrained(run.path / "model")
    assert '"name": "ask"' in exported.apply_chat_template(messages, tools=TOOLS, tokenize=False)


def test_a_ggufs_export_says_that_ollama_makes_no_tool_calls(tiny_model):
    model = {"model.name": tiny_model("llama", chat=True, max_position_embeddings=2048)}
    plain, calling = (
        plan_for("chat", tiny.sample_rows(name)[:4], **model) for name in ("dialogues.jsonl", "tools.jsonl")
    )
    assert FORMATS["gguf"].notes(plain.spec, chat=True) == []
    assert "Ollama makes none" in FORMATS["gguf"].notes(calling.spec, chat=True)[0]
