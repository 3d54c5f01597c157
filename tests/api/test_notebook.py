"""The quickstart's cells, and what a notebook shows of a run."""

import ast
import json
import logging
import re
import shutil
import sys
from fnmatch import fnmatch
from functools import partial
from html.parser import HTMLParser
from importlib.metadata import version
from pathlib import Path
from types import ModuleType

import datasets
import pytest
import transformers

import hfrecipes

NOTEBOOK = Path(__file__).parents[2] / "notebooks" / "quickstart.ipynb"


@pytest.fixture
def library_defaults(caplog, monkeypatch):
    """As in a new kernel. An earlier test's command line may have changed them."""
    monkeypatch.setitem(sys.modules, "ipykernel", ModuleType("ipykernel"))
    monkeypatch.setattr("transformers.utils.logging._tqdm_active", True)
    progress = sys.modules["datasets.utils.tqdm"]
    monkeypatch.setattr(progress, "HF_DATASETS_DISABLE_PROGRESS_BARS", None)
    monkeypatch.setattr(progress, "_hf_datasets_progress_bars_disabled", False)
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    caplog.set_level(logging.WARNING, "transformers")


def run_cell(source, names):
    """The value of its last line, which a notebook would display."""
    *first, last = ast.parse(source).body
    exec(ast.unparse(first if isinstance(last, ast.Expr) else [*first, last]), names)
    return eval(ast.unparse(last), names) if isinstance(last, ast.Expr) else None


def tags(page):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda name, attributes: found.append((name, dict(attributes)))
    parser.feed(page)
    return found


def test_the_quickstart_trains_quietly_and_pushes(
    library_defaults, tiny_model, hub, tmp_path, monkeypatch, capsys, caplog
):
    monkeypatch.chdir(tmp_path)
    for name in ("distilbert/distilbert-base-uncased", "intfloat/e5-small-v2"):
        base = shutil.copytree(tiny_model("bert"), name)
    cells = json.loads(NOTEBOOK.read_text(encoding="utf-8"))["cells"]
    install, *code = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    assert fnmatch(f"hfrecipes-{version('hfrecipes')}-py3-none-any.whl", install.split()[-1])
    monkeypatch.setattr(hfrecipes, "run", partial(hfrecipes.run, max_steps=2, **{"data.limit": 40}))
    capsys.readouterr()
    names = {}
    _, run, _, address = (run_cell(source, names) for source in code)

    out, err = capsys.readouterr()
    assert out.startswith(("It gives the right label", "Do not ship")) and "  run.generate(" in out
    assert "I was charged twice. → " in out
    assert not re.findall("LOAD REPORT|Loading weights|Map:|shards", err + caplog.text)
    ((tag, frame),) = tags(run._repr_html_())
    assert (tag, frame["sandbox"], frame["srcdoc"]) == ("iframe", None, (run.path / "report.html").read_text("utf-8"))
    assert (address, hub.repos) == (f"{hub.url}/me/ticket-classifier", {"me/ticket-classifier": "private"})
    assert "model.safetensors" in hub.files

    transformers.AutoModelForSequenceClassification.from_pretrained(base)
    datasets.Dataset.from_dict({"a": [1]}).map(dict)
    err = capsys.readouterr().err
    assert "LOAD REPORT" in caplog.text and "Loading weights" in err and "Map:" in err


def test_a_refused_run_gives_the_libraries_their_settings_back(library_defaults, tmp_path):
    with pytest.raises(hfrecipes.UserError):
        hfrecipes.run("classify", tmp_path / "missing.csv", output=tmp_path / "run")
    assert transformers.logging.get_verbosity() == logging.WARNING and not datasets.are_progress_bars_disabled()


@pytest.mark.slow
def test_a_first_reply_shows_no_loading_bar(chat_run, library_defaults, capsys):
    assert hfrecipes.load(chat_run.path).chat().say("Good night").output == "Sleep well."
    assert "Loading weights" not in capsys.readouterr().err
