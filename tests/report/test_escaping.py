import csv
import io
from xml.etree import ElementTree

import transformers
from huggingface_hub import ModelCard


def test_users_text_stays_text_on_the_card_in_the_terminal_and_in_csv(hostile_run, cli, tmp_path, monkeypatch):
    card = ModelCard.load(hostile_run.path / "model" / "README.md")
    assert "<img" not in card.text and "script" not in card.content.replace("name or description", "")
    monkeypatch.chdir(hostile_run.path.parent)
    name = hostile_run.path.name
    for words in (["runs", "."], ["compare", name, name], ["generate", name, "a", "--samples", "3"], ["eval", name]):
        result = cli(*words)
        assert (result.code, "\x1b" in result.out + result.err) == (0, False)
    assert list(csv.reader(io.StringIO(cli("runs", ".", "--csv").out)))[1][0].startswith("'=1+1")
    cli("generate", name, "a", "--samples", "3", "--output", tmp_path / "out.csv")
    assert "'=cmd|" in (tmp_path / "out.csv").read_text(encoding="utf-8")


def test_the_card_has_results_a_plot_and_the_version_that_it_needs(keyword_run):
    card = ModelCard.load(keyword_run.path / "model" / "README.md")
    results = {each.metric_type: each.metric_value for each in card.data.eval_results}
    assert results == {
        name: round(value, 4) for name, value in keyword_run.metrics["tuned"].items() if "baseline" not in name
    }
    assert f"saved with transformers {transformers.__version__}" in card.text and "(loss.svg)" in card.text
    assert ElementTree.parse(keyword_run.path / "model" / "loss.svg").getroot().tag.endswith("svg")
