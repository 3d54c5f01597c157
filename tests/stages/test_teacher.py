import json
import re
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from uuid import uuid4

import pytest
import torch
from transformers import AutoModelForSequenceClassification

import hfrecipes
from hfrecipes import RunFailed, UserError
from hfrecipes.api.plan import Planner
from hfrecipes.api.request import gather_request, open_recipe
from hfrecipes.data.store import cache_folder
from hfrecipes.evaluate.scores import NO_SCORE
from hfrecipes.losses.classes import ClassLoss
from hfrecipes.losses.distillation import DistillationConfig
from hfrecipes.stages import endpoint
from hfrecipes.stages.answers import TRIAL_ROWS
from hfrecipes.stages.endpoint import Endpoint, Question
from tests import tiny

TICKETS = tiny.sample_rows("tickets.jsonl")[:100]
LABELS = {row["text"]: row["label"] for row in TICKETS}
QUICK = {"max_steps": 2, "disable_tqdm": True, "bf16": False}
KEY = "key-for-this-host-alone"


class StandIn(BaseHTTPRequestHandler):
    """`server.answer` gives a text, a whole choice, a status, or None to stall."""

    def do_GET(self):
        self.send(200, {"data": [{"id": self.server.model, "created": self.server.created()}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append((body, self.headers))
        answer = self.server.answer(body["messages"][-1]["content"])
        if answer is None:
            self.rfile.read(1)  # Until the client leaves.
        elif isinstance(answer, int):
            self.send(answer, {"error": {"message": f"No, {self.headers['authorization']}"}})
        else:
            choice = answer if isinstance(answer, dict) else {"message": {"content": answer}, "finish_reason": "stop"}
            self.send(200, {"choices": [choice]})

    def send(self, status, content):
        self.send_response(status)
        for name, value in {"content-type": "application/json", "retry-after-ms": "1", **self.server.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(json.dumps(content).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def serve(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def start(answer):
        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), StandIn))
        vars(server).update(answer=answer, requests=[], headers={}, model=uuid4().hex, created=lambda: None)
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        stack.callback(server.shutdown)
        return server

    with ExitStack() as stack:
        yield start


def asked(server):
    return [body["messages"][-1]["content"] for body, _ in server.requests]


def inputs(rows, *columns):
    tiny.write_rows(path := Path("inputs.jsonl"), [{name: row[name] for name in columns} for row in rows])
    return path


def plan_of(recipe, rows, eval_data=None, **flags):
    return Planner(gather_request(recipe, {}, data=rows, eval_data=eval_data, **flags)).plan()


def test_failures_cost_no_row_and_no_request_is_paid_for_twice(serve, cli, tiny_model, monkeypatch):
    monkeypatch.setattr(endpoint, "TIMEOUT_SECONDS", 2)
    monkeypatch.setattr(endpoint, "RETRIES", 2)
    monkeypatch.setenv("HFRECIPES_KEY_127_0_0_1", KEY)
    own, scored, pool = TICKETS[:30], TICKETS[30:40], [row["text"] for row in TICKETS[40:]]
    cut = {"message": {"content": LABELS[pool[1]]}, "finish_reason": "length"}
    declined = {"message": {"content": None, "refusal": "No."}, "finish_reason": "stop"}
    faults = {pool[0]: [f"Purple, {KEY}"], pool[1]: [cut], pool[2]: [declined], pool[3]: [429, 500], pool[4]: [None]}
    faults |= {pool[5]: [503] * 3, scored[0]["text"]: ["Purple"]}
    answered = Counter()

    def answer(text):
        reply = faults[text].pop() if faults.get(text) else f"**{LABELS[text].upper()}**"
        answered[text] += isinstance(reply, str | dict)
        return reply

    server = serve(answer)
    tiny.write_rows(Path("own.jsonl"), own)
    tiny.write_rows(Path("scored.jsonl"), scored)
    nearly_scored = {"text": scored[1]["text"].upper() + "!"}
    words = ["classify", "--data", "own.jsonl", "--eval-data", "scored.jsonl", "--model", tiny_model("bert")]
    words += ["--unlabelled", inputs([*TICKETS, nearly_scored], "text"), "--teacher", server.url, "max_steps=2"]

    cost = json.loads(cli("check", *words, "--json").out)["teacher"]
    assert (cost["requests"], server.requests) == (70, [])
    failed = cli("run", *words, "--output", "run")
    assert (failed.code, "answers so far are kept" in failed.err) == (1, True)
    resumed = cli("run", "classify", "--output", "run", "--resume")
    assert resumed.code == 0, resumed.err
    assert answered == dict.fromkeys([*pool, *(row["text"] for row in scored)], 1)
    sent = {json.dumps(body["messages"]): body["messages"] for body, _ in server.requests}.values()
    assert cost["input_tokens"] == sum(len(turn["content"].encode()) for turns in sent for turn in turns) // 4
    assert {turn["content"] for turns in sent for turn in turns[1:-1:2]} <= {row["text"] for row in own}

    metrics = hfrecipes.load("run").metrics
    dropped = {"it is none of the labels": 1, "it was cut off": 1, "the teacher declined": 1}
    assert metrics["teacher"] == {"asked": 60, "kept": 57, "dropped": dropped}
    assert (metrics["base"]["teacher_accuracy"], metrics["data"]["eval_rows"]) == (0.9, 10)
    assert re.search(r"the teacher\. Accuracy: \S+ against 90.0%", " ".join(resumed.out.split()))
    assert {headers["authorization"] for _, headers in server.requests} == {f"Bearer {KEY}"}
    written = [path for path in (*Path("run").rglob("*"), *cache_folder().glob("answers-*")) if path.is_file()]
    assert not any(KEY.encode() in path.read_bytes() for path in written)
    assert KEY not in failed.err + resumed.err
    assert "127.0.0.1" not in Path("run/model/README.md").read_text()
    again = plan_of("classify", own, scored, model=tiny_model("bert"), unlabelled="inputs.jsonl", teacher=server.url)
    assert again.lesson.cost(again.scored).requests == 0


def test_a_teacher_that_was_trained_again_is_asked_again(serve, tiny_model):
    server, texts = serve(LABELS.get), inputs(TICKETS[:50], "text")

    def requests(created):
        server.created, server.requests = created, []
        plan_of(
            "classify", TICKETS[:40], model=tiny_model("bert"), unlabelled=texts, teacher=server.url
        ).lesson.answers()
        return len(server.requests)

    assert [requests(each) for each in (lambda: 200, lambda: 200, lambda: None, lambda: 100)] == [10, 0, 0, 10]
    assert requests(lambda: int(time.time())) == 0


def ask(url):
    replies = []
    question = Question("key", {}, [{"role": "user", "content": "A private text"}])
    Endpoint(url, "model").ask([question], lambda question, reply: replies.append(reply))
    return replies[0]


def test_texts_and_keys_go_nowhere_else(serve, monkeypatch):
    named, other = serve(lambda text: "Yes"), serve(lambda text: "Yes")
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "HFRECIPES_KEY_LOCALHOST"):
        monkeypatch.setenv(name, KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Key: {KEY}\nAuthorization: {KEY}")
    for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY", "OPENAI_BASE_URL"):
        monkeypatch.setenv(name, other.url)
    monkeypatch.setenv("no_proxy", "")
    assert ask(named.url).text == "Yes"
    assert KEY not in str(named.requests[0][1])
    named.answer, named.headers = lambda text: 307, {"location": f"{other.url}/chat/completions"}
    with pytest.raises(RunFailed, match="redirects"):
        ask(named.url)
    assert not other.requests
    named.answer = lambda text: 401
    with pytest.raises(RunFailed, match="HFRECIPES_KEY_127_0_0_1"):
        ask(named.url)
    for url in (named.url.replace("//", f"//me:{KEY}@"), f"{named.url}?key={KEY}"):
        with pytest.raises(UserError, match="no password") as raised:
            plan_of("classify", TICKETS, teacher=url)
        assert KEY not in str(raised.value)


def test_a_useless_teacher_is_not_paid_for_long(serve, tiny_model):
    server = serve(lambda text: "Purple")
    plan = plan_of(
        "classify", TICKETS[:40], model=tiny_model("bert"), unlabelled=inputs(TICKETS, "text"), teacher=server.url
    )
    with pytest.raises(UserError, match="'Purple', and it is none of the labels"):
        plan.lesson.answers()
    assert len(server.requests) == TRIAL_ROWS < len(plan.lesson.inputs.rows)


def test_minutes_are_refused_before_a_teacher_is_asked(serve, tiny_model):
    server, texts = serve(LABELS.get), inputs(TICKETS, "text")
    flags = {"labels": sorted({*LABELS.values()}), "unlabelled": texts, "teacher": server.url}
    with pytest.raises(UserError, match="--minutes cannot plan a teacher's answers"):
        hfrecipes.run("classify", model=tiny_model("bert"), minutes=5, **flags)
    assert not server.requests


def is_short(output, row):
    return len(output) < 20


_SPANS = '[{"start": 12, "end": 15, "label": "person", "text": "Ann"}]'
CASES = {
    "tag": ("diary", "bert", {"text": "Annual fee: Ann"}, "spans", _SPANS),
    "extract": ("orders", "llama", {"text": "It is Ann."}, "fields", '{"name": "Ann"}'),
    "keywords2text": ("sentences", "llama", {"keywords": ["yak", "moo"]}, "text", "A yak can moo."),
    "text2text": ("scenes", "llama", {"source": "a yak"}, "target", "brown"),
    "table2text": ("catalogue", "llama", None, "text", None),
    "chat": ("dialogues", "llama", {"messages": [{"role": "user", "content": "A yak?"}]}, "messages", None),
}
REPLIES = {
    "tag": {
        '```json\n[{"label": "Person", "text": "Ann", "start": 99}]\n```': "",
        '[{"label": "person", "text": "Bob"}]': "a span is not in the text",
        '[{"label": "animal", "text": "Ann"}]': "it is none of the labels",
    },
    "extract": {
        '{"name": "Ann", "day": null}': "",
        '{"name": "Bob"}': "a copied field is not in the text",
        '{"name": 3}': "the schema refuses it",
        "Ann": "it is no JSON object",
    },
    "keywords2text": {"A yak can moo.": "", "A yak.": "it breaks the recipe's constraint or facts"},
    "text2text": {"<think>Yaks…</think>brown": "", "brown, " * 5: "it fails is_short", " ": "it is empty"},
    "table2text": {"It costs 98765.": "it breaks the recipe's constraint or facts"},
    "chat": {"Yes.": ""},
}


@pytest.mark.parametrize("name", CASES)
def test_only_answers_that_pass_the_recipe_become_rows(name, serve, tiny_model):
    sample, family, row, column, cell = CASES[name]
    *rows, last = tiny.sample_rows(f"{sample}.jsonl")[:60]
    if name == "table2text":
        row, cell = {key: value for key, value in last.items() if key != "text"}, last["text"]
    replies = REPLIES[name] | ({cell: ""} if name == "table2text" else {})
    recipe = open_recipe(name).recipe if name == "text2text" else name
    if name == "text2text":
        recipe = replace(recipe, objective=replace(recipe.objective, checker=is_short))
    server, given = serve(None), inputs([row, *(each for each in rows if each.keys() >= row.keys())], *row)
    lesson = plan_of(recipe, rows, model=tiny_model(family), unlabelled=given, teacher=server.url).lesson
    assert len(lesson.inputs.rows) == 1  # The others are training rows, or held out.
    for reply, reason in replies.items():
        server.answer = lambda text, reply=reply: reply
        lesson.teacher.replies.clear()
        if reason:
            with pytest.raises(UserError, match=reason):
                lesson.answers()
        else:
            (kept,) = lesson.answers().rows
            assert kept[column] == (cell or [*row["messages"], {"role": "assistant", "content": reply}])


@pytest.mark.slow_except("text2text")
@pytest.mark.parametrize("recipe", ["classify", "text2text"])
def test_with_no_labelled_row_it_reports_agreement(recipe, serve, cli, tiny_model):
    server = serve(LABELS.get)
    given = inputs([row | {"source": row["text"]} for row in TICKETS], "text" if recipe == "classify" else "source")
    words = [recipe, "--teacher", server.url, "teacher.max_rows=40", "max_steps=2"]
    if recipe == "classify":
        words += ["--data", given, "--labels", ",".join(set(LABELS.values())), "--model", tiny_model("bert")]
    else:
        words += ["--unlabelled", given, "--model", tiny_model("llama")]
    assert "40 requests" in cli("check", *words).out
    assert not server.requests
    result = cli("run", *words, "--output", "run")
    assert result.code == 0, result.err
    metrics = hfrecipes.load("run").metrics
    assert (metrics["tuned"], metrics["verdict"]["result"], metrics["agreement"]["rows"]) == ({}, "unclear", 4)
    for text in (result.out, Path("run/model/README.md").read_text(), Path("run/report.html").read_text()):
        assert "Agreement with the teacher" in text
    assert "accuracy" not in result.out.lower()
    assert "--data" in cli("eval", "run").err
    for path in cache_folder().glob("answers-*"):  # As on another machine.
        path.unlink()
    assert "already finished" in cli("run", recipe, "--output", "run", "--resume").err
    assert len(server.requests) == 40


@pytest.mark.slow
def test_a_run_teaches_a_student_with_another_tokenizer(serve, tiny_model):
    learns = QUICK | {"max_steps": 100, "learning_rate": 3e-3, "per_device_train_batch_size": 16}
    teacher = hfrecipes.run("classify", TICKETS, eval_data=TICKETS, model=tiny_model("bert"), **learns)
    few = [*{row["label"]: row for row in TICKETS[10:]}.values()]
    flags = {"model": tiny_model("roberta"), "unlabelled": inputs(TICKETS, "text"), "teacher": teacher.path}
    flags["objective.head"] = "random"  # A fitted one could win by chance on the ten scored rows, and be kept.
    student = hfrecipes.run("classify", few, eval_data=TICKETS[:10], **flags, **learns)
    pool = [row["text"] for row in TICKETS[10:] if row not in few]
    assert student.metrics["teacher"]["kept"] == len(pool)
    own, its = ([each.output for each in run.generate(pool)] for run in (student, teacher))
    assert sum(a == b for a, b in zip(own, its, strict=True)) > 0.8 * len(pool)


@pytest.mark.slow
def test_a_teachers_logits_go_with_texts_in_pieces(serve, tiny_model):
    rows = [row | {"text": row["text"] * (1 + at % 3 * 4)} for at, row in enumerate(TICKETS[:40])]
    settings = QUICK | {"model": tiny_model("bert"), "objective.max_length": 64}
    teacher = hfrecipes.run("classify", rows, **settings)
    student = hfrecipes.run("classify", rows, teacher=teacher.path, unlabelled=inputs(TICKETS[40:], "text"), **settings)
    assert student.metrics["base"]["teacher_accuracy"] == teacher.metrics["tuned"]["accuracy"]
    assert student.metrics["teacher"]["kept"] == 60


@pytest.mark.slow
def test_a_dense_model_answers_for_the_pruned_one(serve, tiny_model):
    flags = {"model": tiny_model("bert"), "unlabelled": inputs(TICKETS, "text")}
    run = hfrecipes.run("prune", TICKETS[:40], **flags, **QUICK)
    stages = ["labels", "names", "unlabelled", "dense", "teacher", "tuning"]
    assert [stage["name"] for stage in run.metrics["stages"]] == stages
    assert run.metrics["teacher"]["kept"] == 60


def test_a_teachers_stored_logits_give_the_loss_that_running_it_does():
    configs = (tiny.config_for("bert", num_labels=3) for _ in range(2))
    student, teacher = (AutoModelForSequenceClassification.from_config(each).eval() for each in configs)
    batch = tiny.collate(tiny.random_examples("bert", [9, 17, 5])) | {"labels": torch.tensor([2, 0, 1])}
    stored = batch | {"reference": teacher(batch["input_ids"], batch["attention_mask"]).logits.detach()}
    running, reading = (DistillationConfig(each, 1.0, 2.0).added_to(ClassLoss(student)) for each in (teacher, student))
    student.training = True  # With no dropout in its layers.
    torch.testing.assert_close(reading.sums(stored).loss, running.sums(batch).loss)
    assert reading.passes(stored, 20) == running.passes(batch, 20)


@pytest.mark.parametrize("kind", ["several", "number"])
def test_a_teacher_gives_several_labels_or_a_number(kind, serve, tiny_model):
    labels = [["a_b", "c"], ["c"], []] if kind == "several" else [0.5, 1.5, 4.0]
    rows = [{"text": row["text"], "label": labels[at % 3]} for at, row in enumerate(TICKETS[:33])]
    server = serve(lambda text: "C, a b." if kind == "several" else "1.5")
    given = inputs(TICKETS[40:41], "text")
    plan = plan_of("classify", rows[3:], rows[:3], model=tiny_model("bert"), unlabelled=given, teacher=server.url)
    (kept,) = plan.lesson.answers().rows
    metrics = plan.lesson.with_score(NO_SCORE, plan.scored).metrics
    if kind == "several":
        assert (kept["label"], metrics["teacher_precision"]) == ('["a_b", "c"]', 0.5)
    else:
        assert (kept["label"], metrics["teacher_loss"]) == ("1.5", pytest.approx((1 + 0 + 2.5**2) / 3))


@pytest.mark.slow
@pytest.mark.parametrize("chat", [True, False])
def test_a_model_folder_is_prompted_if_it_is_a_chat_model(chat, serve, tiny_model):
    rows, folder = tiny.sample_rows("scenes.jsonl")[:21], tiny_model("llama", chat=chat)
    flags = {"model": tiny_model("gpt2"), "unlabelled": inputs(rows[20:], "source"), "teacher": folder}
    lesson = plan_of("text2text", rows[:20], **flags).lesson
    engine, prompts = lesson.teacher.model.generator.engine, []

    def generate(given, config, *stops):
        prompts.extend(map(engine.spec.detokenize, given))
        return [[*engine.spec.tokenize("blue"), config.eos_token_id[0]]]

    engine.generate = generate
    assert lesson.answers().rows[0]["target"] == "blue"
    assert rows[20]["source"] in prompts[0]
    assert sum(row["source"] in prompts[0] for row in rows[:20]) == (3 if chat else 0)
