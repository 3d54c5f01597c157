"""Conversations in the field's layouts: all of each is used, or accounted for."""

import json
import random
from dataclasses import replace

import pandas as pd
import pytest

from hfrecipes import Data, UserError
from hfrecipes.data.inputs import read_inputs
from hfrecipes.data.overlap import leaked_exchanges, leaked_rows
from hfrecipes.data.records import Reading
from hfrecipes.data.table import read_table
from tests import tiny
from tests.data.specs import PAIRS, read
from tests.tasks.helpers import plan_for

CHAT = Data(columns={"messages": list[dict]})
SYSTEM, TASK, INPUT, REPLY = "Be brief.", "Name the animal.", "It barks.", "A dog."
ASKED = f"{TASK}\n\n{INPUT}"


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


MESSAGES = turns(("system", SYSTEM), ("user", ASKED), ("assistant", REPLY))
SHAREGPT = [{"from": "human", "value": ASKED}, {"from": "gpt", "value": REPLY}]
LAYOUTS = {
    "openai": {"messages": MESSAGES},
    "parts": {"messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in MESSAGES]},
    "values": {"messages": [turn | {"content": [{"type": "text", "value": turn["content"]}]} for turn in MESSAGES]},
    "weighed": {"messages": [*MESSAGES[:2], MESSAGES[2] | {"weight": 1}]},
    "sharegpt": {"conversations": SHAREGPT, "system": SYSTEM},
    "alpaca": {"instruction": TASK, "input": INPUT, "output": REPLY, "system": SYSTEM, "text": "All of it again"},
    "dolly": {"instruction": TASK, "context": INPUT, "response": REPLY, "category": "qa", "system_prompt": SYSTEM},
    "text": {"prompt": ASKED, "completion": REPLY, "system": SYSTEM},
    "turns": {"prompt": MESSAGES[:2], "completion": MESSAGES[2:]},
    "kto": {"prompt": MESSAGES[:2], "completion": MESSAGES[2:], "label": True},
}


def saved(row, suffix, tmp_path):
    if suffix == "jsonl":
        return tiny.write_rows(tmp_path / "rows.jsonl", [row])
    getattr(pd.DataFrame([row]), f"to_{suffix}")(tmp_path / f"rows.{suffix}", index=False)
    return tmp_path / f"rows.{suffix}"


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_in_each_format_is_the_same_conversation(layout, suffix, tmp_path):
    path = saved(LAYOUTS[layout], suffix, tmp_path)
    assert read(path, CHAT) == [(MESSAGES,)]
    assert read(path, PAIRS) == [(f"{SYSTEM}\n\n{ASKED}", REPLY)]
    assert [each.row["source"] for each in read_inputs(path, PAIRS)] == [f"{SYSTEM}\n\n{ASKED}"]
    assert [each.row["messages"][:2] for each in read_inputs(path, CHAT)] == [MESSAGES[:2]]


def test_each_layout_gives_the_same_tokens_and_scored_positions(tiny_model):
    model = {"model.name": tiny_model("llama", chat=True)}
    for recipe in ("chat", "text2text"):
        first, *others = (plan_for(recipe, [row], **model).train[0] for row in LAYOUTS.values())
        assert others == [first] * len(others)
    wrong = turns(("assistant", "A cat."))
    rows = [
        {"prompt": MESSAGES[:2], "chosen": MESSAGES[2:], "rejected": wrong},
        {"chosen": MESSAGES, "rejected": MESSAGES[:2] + wrong},
        {"instruction": TASK, "input": INPUT, "system": SYSTEM, "chosen": REPLY, "rejected": "A cat."},
        {"conversations": SHAREGPT[:1], "system": SYSTEM, "chosen": SHAREGPT[1], "rejected": wrong[0]},
    ]
    first, *others = (plan_for("prefer", [row], **model).train[0] for row in rows)
    assert others == [first] * 3


def test_the_public_instructions_need_no_flag(public):
    rows = [json.loads(line) for line in (public / "instructions/alpaca.jsonl").read_text("utf-8").splitlines()]
    for row, (source, target) in zip(rows, read(public / "instructions/alpaca.jsonl", PAIRS), strict=True):
        assert (
            row["input"].strip() in source and row["instruction"].strip() in source and target == row["output"].strip()
        )


def test_columns_are_accounted_for_once(tmp_path, caplog):
    for name in "ab":
        tiny.write_rows(tmp_path / f"{name}.jsonl", [LAYOUTS["dolly"]])
    read(tmp_path, PAIRS)
    assert caplog.messages == [
        'a.jsonl (a prompt and its reply): reading source from "system_prompt" and "instruction" and "context", '
        'target from "response". Not used: category.',
        "As read, a.jsonl, line 1 is source: Be brief. Name the animal. It barks. | target: A dog.",
    ]
    assert read(tmp_path / "a.jsonl", PAIRS, names={"source": "context"}) == [(INPUT, REPLY)]
    assert "Not used: instruction, category, system_prompt." in caplog.text


def test_an_id_column_is_named_and_not_asked_about(caplog):
    from tests.data.specs import LABELS

    read([{"ticket_id": "T-1", "agent": "Ada", "text": "Hello", "label": "a"}], LABELS)
    assert caplog.messages[:-1] == ["in-memory rows: reading text, label. Not used: ticket_id, agent."]
    read([{"text": "Hello", "other": "Here is a second sentence.", "label": "a"}], LABELS)
    assert "data.columns.text_pair" in caplog.text


def test_a_marked_turn_is_context_and_a_marked_row_is_dropped(tiny_model, caplog):
    talk = turns(("user", "One?"), ("assistant", "Wrong."), ("user", "Two?"), ("assistant", "Right."), ("user", "Bye"))
    talk[1] |= {"weight": 0, "name": "bot"}
    rows = [{"messages": talk, "label": True}] * 2 + [{"messages": MESSAGES, "label": False}]
    plan = plan_for("chat", rows, **{"model.name": tiny_model("llama", chat=True)})
    assert "Wrong." in plan.spec.spell(plan.train[0].input_ids)
    assert plan.spec.spell(plan.train.predicted_tokens(0)) == "Right.<|done|>"
    assert plan.source.table.dropped == {"it is marked as not to be learned (label is false)": 1}
    for said in ("2 turns not learned: marked with the weight 0", "2 turns not learned: no reply", 'field "name"'):
        assert said in caplog.text


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, '"image_url"'),
        ({"messages": MESSAGES, "images": ["dog.png"]}, '"images"'),
        ({"messages": [*MESSAGES[:2], MESSAGES[2] | {"weight": 0.5}]}, "neither 0 nor 1"),
        ({"messages": [{"role": "narrator", "content": "Once"}]}, '"narrator"'),
        ({"instruction": TASK, "output": REPLY, "history": "long"}, "history is not a list"),
    ],
)
def test_what_cannot_be_learned_is_refused_by_name(row, reason):
    with pytest.raises(UserError, match=reason):
        read([row], CHAT)


def test_a_run_of_the_first_reading_gets_the_rows_that_it_had():
    assert read_table([LAYOUTS["dolly"]], PAIRS, reading=Reading(1)).rows["source"][0] == TASK
    marked = [*MESSAGES[:2], MESSAGES[2] | {"weight": 0, "reasoning_content": "Hm."}]
    assert read_table([{"messages": marked}], CHAT, reading=Reading(1)).rows["messages"][0] == MESSAGES


@pytest.mark.parametrize("seed", range(60))
def test_every_cell_is_in_a_row_or_in_the_account(seed, tmp_path, caplog):
    rng, words = random.Random(seed), iter(f"w{number}x" for number in range(10**4))
    names = rng.choice([["instruction", "input", "output"], ["question", "context", "answer"], ["messages"]])
    names += rng.sample(["system", "category", "reasoning", "notes", "source_url"], rng.randint(0, 3))
    rng.shuffle(names)

    def cell(name):
        if name == "messages":
            roles = ["user", "assistant"] * rng.randint(1, 3)
            return [{"role": role, "content": next(words), "weight": int(rng.random() < 0.9)} for role in roles]
        return next(words) if rng.random() < 0.9 else ""

    rows = [{name: cell(name) for name in names} for _ in range(12)]
    spec = replace(rng.choice([CHAT, PAIRS]), max_dropped=1)
    table = read_table(tiny.write_rows(tmp_path / "rows.jsonl", rows), spec)
    kept = {row["_place"]: json.dumps(row) for row in table.rows}
    assert table.read == len(kept) + sum(table.dropped.values()) == sum(any(row.values()) for row in rows)
    unused = caplog.messages[0].partition("Not used: ")[2]
    for number, row in enumerate(rows, 1):
        for name, value in row.items():
            texts = [turn["content"] for turn in value] if name == "messages" else [value]
            found = kept.get(f"rows.jsonl, line {number}")
            assert found is None or all(text in found for text in texts) != (name in unused) or not value


def test_leaks_are_counted_by_exchange_also_where_a_word_differs():
    reply = (
        "You can borrow up to five tools at a time for one week, and renew each of them twice at the desk or online."
    )
    known = turns(("user", "How many tools can I borrow?"), ("assistant", reply))
    nearly = turns(("user", "how many tools can I borrow"), ("assistant", reply.replace("twice", "once")))
    other = turns(("user", "When are you open?"), ("assistant", "From nine to five on every weekday."))
    fresh = turns(("user", "How many tools can I borrow?"), ("assistant", "As many as you can carry."))
    train = read_table([{"messages": turns(("user", "Hi"), ("assistant", "Hello")) + known}], CHAT)
    scored = read_table([{"messages": each} for each in (other + known, nearly, fresh)], CHAT)
    assert leaked_exchanges([train], scored, CHAT) == [[False, True], [True], [False]]
    assert leaked_rows([train], scored, CHAT).tolist() == [True, True, False]
