"""Finished runs that tests in several folders use."""

import shutil

import pytest

import hfrecipes
from tests import tiny

REPLIES = {
    "Who are you?": "I am the dog of the house.",
    "Where is the ball?": "The ball is in the park. It is red.",
    "What do you eat?": "Bread, and a café crème.",
    "Good night": "Sleep well.",
}
DIALOGUES = [
    {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": said}]}
    for asked, said in REPLIES.items()
]
QUIET = {"disable_tqdm": True, "save_strategy": "no", "eval_strategy": "no", "load_best_model_at_end": False}

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not installed")


@pytest.fixture(scope="session")
def chat_run(tiny_model, tmp_path_factory):
    """It knows the replies by heart."""
    model = tiny_model("llama", chat=True, rope_parameters={"rope_type": "default", "rope_theta": 50_000.0})
    settings = {"max_steps": 120, "learning_rate": 1e-2, "output": tmp_path_factory.mktemp("chat") / "shop", **QUIET}
    return hfrecipes.run("chat", DIALOGUES, eval_data=DIALOGUES, model=model, **settings)


@pytest.fixture(scope="session")
def classifier_run(tiny_model, tmp_path_factory):
    settings = {"max_steps": 30, "learning_rate": 3e-3, "data.eval_size": 40, "objective.head": "random", **QUIET}
    rows = tiny.sample_rows("tickets.jsonl")[:120]
    return hfrecipes.run("classify", rows, model=tiny_model("bert"), output=tmp_path_factory.mktemp("c"), **settings)


@pytest.fixture(scope="session")
def t5_run(tiny_model, tmp_path_factory):
    settings = {"max_steps": 2, "data.limit": 20, "data.eval_limit": 4, **QUIET}
    return hfrecipes.run("keywords2text", model=tiny_model("t5"), output=tmp_path_factory.mktemp("t5"), **settings)


@pytest.fixture
def copy_of(tmp_path):
    return lambda run: hfrecipes.load(shutil.copytree(run.path, tmp_path / "run"))
