"""The server, through the official client and through bare sockets."""

import json
import random
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from types import SimpleNamespace

import openai
import pytest
import transformers as tf
import uvicorn

from hfrecipes.api.generating import open_generator
from hfrecipes.api.request import resolve
from hfrecipes.generate.options import GenerationOptions, Streamer
from hfrecipes.language.keywords import covers
from hfrecipes.serve.app import build_app
from hfrecipes.serve.worker import Worker
from tests.shared_runs import REPLIES

BALL = [{"role": "user", "content": "Where is the ball?"}]


class Served:
    def __init__(self, port, worker=None, key=None):
        self.port, self.worker, self.key = port, worker, key
        self.client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key or "none", max_retries=0)

    def chat(self, messages=BALL, **options):
        return self.client.chat.completions.create(model="any", messages=messages, **options)

    def post(self, body, route="/predict", **headers):
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            headers = {"Authorization": f"Bearer {self.key}"} | headers
            connection.request("POST", route, json.dumps(body) if isinstance(body, dict) else body, headers)
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def begin(self, body, route):
        connection = HTTPConnection("127.0.0.1", self.port)
        connection.request("POST", route, json.dumps(body), {"Authorization": f"Bearer {self.key}"})
        return connection


@contextmanager
def serving(run, key=None, **defaults):
    with socket.create_server(("127.0.0.1", 0)) as listening, Worker(run._generator()) as worker:
        app = build_app(worker, "shop", GenerationOptions(**defaults), key)
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none"))
        thread = threading.Thread(target=server.run, args=([listening],))
        thread.start()
        try:
            yield Served(listening.getsockname()[1], worker, key)
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def served(chat_run):
    with serving(chat_run, "secret") as found:
        yield found


def until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("It never happened.")


@contextmanager
def held(monkeypatch):
    """The model waits after its first token. Yields the streamers that it has reached."""
    reached, go, hear = [], threading.Event(), Streamer.hear

    def wait(self, read):
        enough = hear(self, read)
        reached.append(self)
        go.wait(30)
        return enough

    monkeypatch.setattr(Streamer, "hear", wait)
    try:
        yield reached
    finally:
        go.set()


def test_the_openai_client_gets_replies_usage_and_the_model(served, chat_run):
    tokenizer, reply = tf.AutoTokenizer.from_pretrained(chat_run.path / "model"), served.chat()
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (REPLIES[BALL[0]["content"]], "stop")
    read = len(tokenizer.apply_chat_template(BALL, add_generation_prompt=True)["input_ids"])
    written = len(tokenizer.encode(reply.choices[0].message.content, add_special_tokens=False)) + 1
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (read, written)
    short = served.chat([{"role": "user", "content": [{"type": "text", "text": "Good night"}]}], max_tokens=2, n=2)
    assert [each.finish_reason for each in short.choices] == ["length"] * 2 and short.usage.completion_tokens == 4
    assert [model.id for model in served.client.models.list()] == [served.client.models.retrieve("shop").id] == ["shop"]
    written_at = (chat_run.path / "model" / "model.safetensors").stat().st_mtime
    assert served.client.models.retrieve("shop").created == pytest.approx(written_at, abs=2)
    with pytest.raises(openai.NotFoundError, match="one model, 'shop'"):
        served.client.models.retrieve("other/model")
    sampled = [served.chat(temperature=2, seed=seed).choices[0].message.content for seed in (1, 1, 2, 3)]
    assert sampled[0] == sampled[1] and len(set(sampled)) > 1


def test_sampling_is_as_openai_specifies(served):
    def first_tokens(**options):
        replies = (served.chat(n=16, max_tokens=1, seed=seed, **options) for seed in range(0, 96, 16))
        return {choice.message.content for reply in replies for choice in reply.choices}

    assert len(first_tokens(temperature=100)) > 50 >= len(first_tokens(temperature=100, extra_body={"top_k": 50}))
    unknown = [{"role": "user", "content": "zq zq zq zq zq zq zq zq zq zq zq zq"}]
    unset, at_1 = (served.chat(unknown, n=16, seed=0, max_tokens=8, **given) for given in ({}, {"temperature": 1}))
    assert unset.choices == at_1.choices and len({each.message.content for each in unset.choices}) > 1
    for greedy in ({"top_p": 0, "temperature": 2}, {"temperature": 1e-45}, {"extra_body": {"audio": None}}):
        assert served.chat(**greedy).choices[0].message.content == REPLIES[BALL[0]["content"]]


def test_an_empty_assistant_turn_is_read_and_a_last_one_is_refused(served, chat_run):
    turns = [*BALL, {"role": "assistant", "content": ""}, *BALL]
    tokenizer = tf.AutoTokenizer.from_pretrained(chat_run.path / "model")
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    assert served.chat(turns).usage.prompt_tokens == len(prompt)
    with pytest.raises(openai.BadRequestError, match="ends with the assistant's turn"):
        served.chat([*BALL, {"role": "assistant", "content": "The ball"}])


def test_embeddings_take_as_many_texts_as_openai_and_refuse_its_tokens(tiny_model):
    resolved = resolve("embed", {}, tiny_model("bert"))
    with serving(SimpleNamespace(_generator=lambda: open_generator(resolved))) as served:
        create, texts = partial(served.client.embeddings.create, model="any"), [f"dog {at}" for at in range(300)]
        found = create(input=texts).data
        assert [each.index for each in found] == list(range(300))
        assert found[-1].embedding == pytest.approx(create(input=texts[-1]).data[0].embedding, abs=1e-5)
        for given, said in [([5, 6], "token ids"), ([[5, 6]], "token ids"), (["a"] * 2049, "2,048"), ([], "2,048")]:
            with pytest.raises(openai.BadRequestError, match=said):
                create(input=given)


@pytest.mark.parametrize(
    ("asked", "stop"), [*((each, None) for each in REPLIES), ("Where is the ball?", ["k. I", "zz"])]
)
def test_a_stream_adds_up_to_the_same_reply(served, asked, stop):
    messages, expected = (
        [{"role": "user", "content": asked}],
        REPLIES[asked].partition("k. I")[0] if stop else REPLIES[asked],
    )
    *chunks, last = served.chat(messages, stop=stop, stream=True, stream_options={"include_usage": True})
    pieces, whole = [chunk.choices[0].delta.content or "" for chunk in chunks], served.chat(messages, stop=stop)
    assert "".join(pieces) == whole.choices[0].message.content == expected and len(list(filter(None, pieces))) > 2
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "stop")
    assert last.usage == whole.usage


def test_a_streamer_never_passes_on_any_of_a_stop_text():
    rng = random.Random(0)
    for _ in range(500):
        text, *stops = ("".join(rng.choices("ab ", k=size)) for size in (20, 3, 5))
        streamer = Streamer((pieces := []).append, stops)
        end = next((end for end in range(20) if streamer.hear(lambda end=end, text=text: text[:end])), 20)
        first = min([text[:end].find(stop) for stop in stops if stop in text[:end]], default=end)
        assert streamer.finish(text[:end])[0] == "".join(pieces) == text[:first]


def test_each_of_64_clients_gets_what_it_gets_alone(served, monkeypatch):
    bodies = [
        {"inputs": [f"{asked} {'a ' * at}"], "options": {"max_new_tokens": 6 + at % 2}}
        for at in range(16)
        for asked in REPLIES
    ]
    alone, sizes, batches = list(map(served.post, bodies)), [], served.worker.generator.batches
    monkeypatch.setattr(
        served.worker.generator, "batches", lambda rows, given: sizes.append(len(rows)) or batches(rows, given)
    )
    with ThreadPoolExecutor(64) as pool:
        with held(monkeypatch):
            together = pool.map(served.post, bodies)
            until(lambda: sum(sizes) + len(served.worker._waiting) == 64)
        assert list(together) == alone and len(sizes) <= 3


def test_bad_requests_get_openais_errors_and_leave_the_server_healthy(served, tmp_path):
    chat = "/v1/chat/completions"
    for status, words, given in [
        (400, "Invalid JSON", {"body": '{"inputs": ['}),
        (400, "Invalid JSON", {"body": "[" * 100_000}),
        (400, "Invalid JSON", {"body": r'{"inputs": ["\ud800"]}'}),
        (413, "1,000,000 bytes", {"body": "", "Content-Length": "2000000"}),
        (413, "1,000,000 bytes", {"body": iter([b" " * 1_000_001])}),
        (401, "API key", {"body": {"inputs": ["a"]}, "Authorization": "Bearer wröng"}),
        (404, "Not Found", {"body": {}, "route": "/v1/images"}),
        (400, "options.config: This server does not take it", {"body": {"options": {"config": {}}}}),
        (400, "options.engine: This server does not take it", {"body": {"options": {"engine": str(tmp_path)}}}),
        (400, "4096", {"body": {"inputs": ["a"], "options": {"max_new_tokens": 5000}}}),
        (400, "256", {"body": {"inputs": ["a"] * 257}}),
        (400, "limit is 8,192", {"body": {"inputs": ["zq " * 9000]}}),
        (400, "is for verse", {"body": {"inputs": ["a"], "options": {"form": "haiku"}}}),
        (400, "tools", {"body": {"messages": BALL, "tools": [{}]}, "route": chat}),
        (400, "presence_penalty", {"body": {"messages": BALL, "presence_penalty": 1}, "route": chat}),
    ]:
        found, answer = served.post(**given)
        assert (found, answer["error"].keys()) == (status, {"message", "type", "param", "code"}), given
        assert words in answer["error"]["message"]
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError) as refusal:
            served.chat([{"role": "user", "content": "zq " * 600}], stream=stream)
        assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.AuthenticationError):
        served.client.with_options(api_key="wrong").models.list()
    assert {served.post({}, route, Authorization="")[0] for route in (chat, "/v1/embeddings")} == {401}
    assert served.chat().choices[0].finish_reason == "stop"


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_429_and_a_client_that_leaves_frees_its_place(served, monkeypatch, stream):
    with held(monkeypatch) as reached:
        writing = served.begin({"messages": BALL, "stream": stream}, "/v1/chat/completions")
        until(lambda: reached)
        waiting = served.begin({"inputs": ["a"] * 256}, "/predict")
        until(lambda: served.worker._waiting)
        with pytest.raises(openai.RateLimitError):
            served.chat()
        waiting.close()
        writing.close()
        until(lambda: not served.worker._waiting and reached[0].has_left)
    assert served.chat().choices[0].finish_reason == "stop"
    assert reached[0].tokens[1] == 2


def test_predict_keeps_guarantees_and_opens_no_path(t5_run, tmp_path):
    (tmp_path / "secret.txt").write_text("zebra")
    with serving(t5_run) as served:
        inputs = ["dog, park", {"keywords": ["rain"], "id": 7}, str(tmp_path / "secret.txt")]
        status, answer = served.post({"inputs": inputs, "options": {"avoid": "the"}})
        first, second, third = answer["outputs"]
        assert status == 200 and covers(first["output"], "park") and second["id"] == 7
        assert "zebra" not in json.dumps(third)
        assert covers(served.chat([{"role": "user", "content": "cat"}]).choices[0].message.content, "cat")
        with pytest.raises(openai.BadRequestError, match="stop would cut"):
            served.chat(stop=".")
        for header in ({"Host": "example.invalid"}, {"Origin": "https://example.invalid"}):
            assert served.post({"inputs": ["dog"]}, **header)[0] == 403


def test_a_classifier_is_served_with_its_confidence(classifier_run, cli):
    printed = cli("generate", classifier_run.path, "My parcel is late", "--json", "--min-confidence", 0.999).out
    with serving(classifier_run, min_confidence=0.999) as served:
        assert served.post({"inputs": ["My parcel is late"]})[1] == {"outputs": [json.loads(printed)]}
        (choice,) = served.chat([{"role": "user", "content": "My parcel is late"}], temperature=0).choices
        assert (choice.message.content, choice.status) == (json.loads(printed)["output"], "unsure")
        with pytest.raises(openai.BadRequestError, match="n must be 1"):
            served.chat(n=2)


def test_another_host_needs_a_key_and_a_taken_port_is_named(chat_run, cli, monkeypatch):
    monkeypatch.delenv("HFRECIPES_API_KEY", raising=False)
    assert "needs a key" in cli("serve", chat_run.path, "--host", "0.0.0.0").err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen on" in cli("serve", chat_run.path, "--port", taken.getsockname()[1]).err


@pytest.mark.slow
def test_sigterm_finishes_what_is_in_flight(chat_run):
    command = [sys.executable, "-m", "hfrecipes", "serve", chat_run.path, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = next(int(found[1]) for line in process.stderr if (found := re.search(r"127.0.0.1:(\d+)", line)))
            stream = iter(Served(port).chat(stream=True, n=16, seed=0, temperature=0.01))  # One after another.
            chunks = [next(stream)]
            process.send_signal(signal.SIGTERM)
            assert sum(chunk.choices[0].finish_reason == "stop" for chunk in [*chunks, *stream]) == 16
            assert process.wait(30) == 143
        finally:
            process.kill()
