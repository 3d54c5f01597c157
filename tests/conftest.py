import contextlib
import gc
import io
import os
import re
import shutil
import tempfile
from dataclasses import dataclass

import pytest

from hfrecipes.cli.process import GARBAGE_THRESHOLD
from tests import savings

# Set before any Hugging Face library is imported: no test reads the user's cache or token, or reaches the Hub.
_HOME = tempfile.mkdtemp(prefix="hfrecipes-tests-")
os.environ.update(HF_HOME=_HOME, HF_ENDPOINT="http://127.0.0.1:9", HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1")
# The expected values are a CPU's. On a GPU, runs would be in bf16, and its benchmark would run at full size.
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")
for _name in ("HF_TOKEN", "HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_DATASETS_CACHE"):
    os.environ.pop(_name, None)

pytest_plugins = ["tests.hub_server", "tests.shared_runs"]

READ_PLOTS = ("test_experiments.py", "test_judging.py")
# Workers take whole files. One of these, if it began late, would leave the other workers idle at the end.
LONGEST_FILES = ("test_recipes.py", "test_docs.py", "test_distributed.py", "test_families.py")

gc.set_threshold(GARBAGE_THRESHOLD)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        slow = {item for item in items if is_slow(item)}
        config.hook.pytest_deselected(items=list(slow))
        items[:] = [item for item in items if item not in slow]
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)


def is_slow(item):
    marker = item.get_closest_marker("slow_except")
    if marker and not any(re.search(pattern, item.callspec.id) for pattern in marker.args):
        return True
    return bool(item.get_closest_marker("slow"))


def pytest_collection_finish(session):
    gc.freeze()


def pytest_runtest_logfinish():
    """Every run collects garbage several times, and would walk all that earlier tests have imported."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure(config):
    shutil.rmtree(_HOME, ignore_errors=True)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a saved tiny model of a family."""
    from tests import tiny

    saved = {}

    def folder(family, **changes):
        key = repr((family, changes))
        if key not in saved:
            saved[key] = tiny.save_model(family, tmp_path_factory.mktemp(family), **changes)
        return saved[key]

    return folder


@pytest.fixture(scope="module", autouse=True)
def only_what_is_read(request):
    folder, name = request.path.parent.name, request.path.name
    with pytest.MonkeyPatch.context() as patch:
        if folder != "report" and name not in READ_PLOTS:
            savings.draw_no_plots(patch)
        if name != "test_judging.py":
            savings.ask_two_general_questions(patch)
        if folder not in ("generate", "serve", "export"):
            savings.write_short_samples(patch)
        patch.setattr("hfrecipes.data.store.SCORES", f"scores-{folder}-{name}-")  # They depend on these patches.
        yield


@pytest.fixture
def speed_follows_size(monkeypatch):
    """In place of timings, which a tiny model or a busy machine would make arbitrary."""
    from hfrecipes.evaluate.speed import Speedup

    def by_size(model, other, examples):
        own, its = (each.num_parameters(exclude_embeddings=True) for each in (model, other))
        return Speedup(its / own, its / own)

    for module in ("hfrecipes.train.pruning", "hfrecipes.stages.prune"):
        monkeypatch.setattr(f"{module}.speedup", by_size)


@dataclass
class Result:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs the command line in this process, in an empty folder."""
    from hfrecipes.cli import main

    monkeypatch.chdir(tmp_path)

    def run(*words):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            try:
                code = main([str(word) for word in words])
            except SystemExit as stop:
                code = stop.code
        return Result(code, out.getvalue(), err.getvalue())

    return run
