import re
from pathlib import Path

import hfrecipes
from tests import tiny

ROOT = Path(__file__).parent.parent


def block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)[1]


def test_the_manuals_recipe_runs_with_the_manuals_settings(tiny_model, tmp_path):
    (tmp_path / "headlines.py").write_text(block("writing-a-recipe.md", "python"))
    (tmp_path / "settings.yaml").write_text(block("settings.md", "yaml").replace("text:", "body:"))
    rows = [
        {"description": row["text"], "headline": row["keywords"][0]} for row in tiny.sample_rows("keywords.jsonl")[:20]
    ]
    options = {"model": tiny_model("t5"), "config": tmp_path / "settings.yaml", "output": tmp_path / "run"}
    run = hfrecipes.run(tmp_path / "headlines.py", rows, **options)
    assert run.metrics["tuned"]["loss"] < run.metrics["base"]["loss"]
    assert "rouge_l" in run.metrics["tuned"]


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
