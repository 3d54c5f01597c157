import os
import subprocess
import sys

import pytest
from huggingface_hub import ModelCard

import hfrecipes
from hfrecipes.report import push
from hfrecipes.report.rendering import escape
from tests import tiny
from tests.hub_server import TOKEN

NOTES = tiny.sample_rows("notes.jsonl")[:10]


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pushed")
    data = tiny.write_rows(folder / "[b](x)notes.jsonl", NOTES)
    return hfrecipes.run("causal_lm", data, model=tiny_model("gpt2"), output=folder / "run", max_steps=1, save_steps=1)


def test_push_uploads_the_model_folder_privately_with_nothing_local_in_it(run, hub, cli, tmp_path_factory):
    result = cli("push", run.path, "me/notes")
    assert (result.code, result.out) == (0, f"Pushed to {hub.url}/me/notes\n")
    assert hub.repos == {"me/notes": "private"}
    assert hub.files.keys() == {path.name for path in (run.path / "model").iterdir()}
    assert hub.files["model.safetensors"] == (run.path / "model" / "model.safetensors").read_bytes()
    for secret in (str(tmp_path_factory.getbasetemp()), TOKEN, NOTES[0]["text"][:30]):
        assert not [name for name, content in hub.files.items() if secret.encode() in content]
    card = ModelCard(hub.files["README.md"].decode())
    assert (card.data.pipeline_tag, card.data.base_model) == ("text-generation", None)
    assert 'name = "me/notes"' in card.text
    assert "on a private data set." in card.text
    assert run.push("me/notes") == f"{hub.url}/me/notes"


def test_weights_travel_by_lfs_from_a_fresh_process(run, hub):
    hub.use_lfs = True
    environment = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_DISABLE_XET": "1"}
    command = [sys.executable, "-m", "hfrecipes", "push", str(run.path), "me/notes", "--public"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert hub.repos == {"me/notes": "public"}
    assert list(hub.blobs.values()) == [(run.path / "model" / "model.safetensors").read_bytes()]


def test_push_works_with_xet_left_on(run, hub):
    environment = {name: value for name, value in os.environ.items() if name != "HF_HUB_DISABLE_XET"}
    command = [sys.executable, "-m", "hfrecipes", "push", str(run.path), "me/notes"]
    done = subprocess.run(
        command, env=environment | {"HF_ENDPOINT": hub.url}, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    assert hub.files["model.safetensors"] == (run.path / "model" / "model.safetensors").read_bytes()


def test_run_with_push_uploads_when_it_is_done(hub, cli, tiny_model):
    result = cli("run", "mlm", "--model", tiny_model("bert"), "max_steps=1", "--lora", "--push", "me/bees", "--public")
    assert result.code == 0
    assert hub.repos == {"me/bees": "public"}
    assert "model.safetensors" in hub.files


@pytest.mark.parametrize(
    ("token", "repo", "said"),
    [("", "me/x", "hf auth login"), ("old", "me/x", "rejected"), (TOKEN, "a/b/c", "owner/name")],
)
def test_a_push_that_cannot_work_is_found_before_training(token, repo, said, hub, cli, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", token)
    result = cli("run", "causal_lm", "--push", repo)
    assert (result.code, said in result.err) == (2, True)
    assert not (tmp_path / "runs").exists()


def test_a_failed_upload_keeps_the_run_and_names_the_retry(hub, cli, tiny_model, tmp_path):
    hub.refuse_with = 403
    result = cli(
        "run", "causal_lm", "--model", tiny_model("gpt2"), "max_steps=1", "--push", "them/x", "--output", "run"
    )
    assert result.code == 2
    assert "may not write to them/x" in result.err
    assert "hfrecipes push run them/x" in result.err
    assert (tmp_path / "run" / "model" / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("model", "said"), [("gated/model", "is gated. Accept its terms"), ("no/such", "Check the spelling")]
)
def test_a_model_that_the_hub_withholds_gets_a_line_with_the_fix(model, said, hub, cli):
    result = cli("run", "causal_lm", "--model", model)
    assert result.code == 2
    assert said in result.err.splitlines()[-1]


def test_markup_stays_text_on_the_card():
    assert escape("<img src=x> | **a** _b_ my_file") == r"&lt;img src=x&gt; \| \*\*a\*\* \_b\_ my_file"


def test_a_push_retries_what_may_pass_can_be_repeated_and_quotes_data_only_when_asked(run, hub, cli, monkeypatch):
    monkeypatch.setattr(push, "WAITS", (0, 0))
    hub.hiccups = [429, 500]
    assert cli("push", run.path, "me/model").code == 0
    assert b"## Samples" not in hub.files["README.md"]
    assert cli("push", run.path, "me/model", "--samples").code == 0
    assert b"## Samples" in hub.files["README.md"]
    for status, said in ((429, "limiting your requests"), (401, "rejected your token"), (403, "may not write")):
        hub.hiccups = [status] * 3
        assert said in cli("push", run.path, "me/model").err


@pytest.mark.parametrize("tells_commits", [True, False])
def test_a_repository_loads_as_the_second_run_and_keeps_its_owners_files(tells_commits, run, hub, tiny_model, tmp_path):
    rows = [{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}]
    model = tiny_model("llama", chat=True)
    first = hfrecipes.run("chat", rows, eval_data=rows, model=model, output=tmp_path / "chat", max_steps=1, lora=True)
    for name in ("adapter_config.json", "model-00001-of-00002.safetensors", "model.safetensors.index.json"):
        (first.path / "model" / name).write_text("{}")
    first.push("me/both")
    own = {"notes.txt": b"mine", "gguf/model.gguf": b"mine", "LICENSE": b"mine", ".gitattributes": b"*.gguf lfs"}
    own |= {"vocab.txt": b"mine"} if tells_commits else {}
    hub.files |= own
    hub.titles = hub.titles | dict.fromkeys(own, "Add my files") if tells_commits else {}
    if tells_commits:  # The Hub adds a line to it within a push's own commit.
        hub.titles[".gitattributes"] = hub.titles["config.json"]
    assert "chat_template.jinja" in hub.files
    run.push("me/both")
    pushed = {path.name: path.read_bytes() for path in (run.path / "model").iterdir()}
    assert hub.files | {"README.md": pushed["README.md"]} == pushed | own


@pytest.mark.parametrize(
    ("role", "repo", "said"),
    [("read", "me/x", "can only read"), ("write", "them/x", "Use me/x"), ("write", "readers/x", "may not write")],
)
def test_a_token_that_may_not_write_there_is_found_before_training(role, repo, said, hub, cli, tmp_path):
    orgs = [{"name": "readers", "roleInOrg": "read"}, {"name": "Writers", "roleInOrg": "write"}]
    hub.account |= {"orgs": orgs, "auth": {"accessToken": {"role": role}}}
    result = cli("run", "causal_lm", "--push", repo)
    assert (result.code, said in result.err, (tmp_path / "runs").exists()) == (2, True, False)
    if role == "write":
        push.check_can_push("writers/x")


@pytest.mark.parametrize(
    ("route", "status", "body", "said"),
    [
        ("/commit/", 403, {"error": "Private repository storage limit reached"}, "/me/model/settings"),
        ("validate-yaml", 400, {"errors": [{"message": '"license" must be one of'}]}, '"license" must be one of'),
        ("validate-yaml", 503, b"<html>Down</html>", "error page"),
        ("/repos/create", 503, b"<html>Down</html>", "failing (HTTP 503)"),
    ],
)
def test_a_failed_push_names_its_cause(route, status, body, said, run, hub, cli, monkeypatch):
    monkeypatch.setattr(push, "WAITS", (0,))
    hub.answers[route] = status, body
    result = cli("push", run.path, "me/model")
    assert (result.code, said in result.err) == (2, True), result.err
