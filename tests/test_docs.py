"""Runs every command and snippet of the manual, on tiny models that stand in folders named like the real ones."""

import csv
import gzip
import json
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from pathlib import Path

import pandas
import pytest

import hfrecipes
from tests import tiny

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
MODELS = {
    "google/flan-t5-small": "t5",
    "google/flan-t5-base": "t5",
    "google-t5/t5-small": "t5",
    "HuggingFaceTB/SmolLM2-135M": "llama",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama",
    "openai-community/gpt2": "gpt2",
    "distilbert/distilgpt2": "gpt2",
    "distilbert/distilbert-base-uncased": "distilbert",
    "sentence-transformers/all-MiniLM-L12-v2": "bert",
    "sentence-transformers/all-MiniLM-L6-v2": "bert",
    "intfloat/e5-small-v2": "bert",
    "FacebookAI/roberta-base": "roberta",
    "cross-encoder/nli-MiniLM2-L6-H768": "roberta",
}
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SHORT = ["max_steps=2", "data.eval_limit=2", "objective.metrics=", "disable_tqdm=true"]
SMALL = ["model.width=32", "model.depth=1"]
# The launcher itself is run in test_distributed.py.
LAUNCHER = re.compile(r"^torchrun .* -m (?=hfrecipes )")
SET_UP = "source .venv/bin/activate"


def blocks(text, language=r"sh|python|yaml|csv"):
    return re.findall(rf"```({language})\n(.*?)```", text, re.DOTALL)


def examples():
    """Each page's blocks. A section that starts our server in a new process is a slow case of its own."""
    for page in PAGES:
        sections = page.read_text(encoding="utf-8").split("\n## ")
        served = [each for each in sections if "\nhfrecipes serve " in each]
        if found := blocks("".join(each for each in sections if each not in served)):
            yield pytest.param(found, id=page.name)
        yield from (pytest.param(blocks(each), id=f"{page.name}-served", marks=pytest.mark.slow) for each in served)


def write_table(name, header, rows, delimiter=","):
    with Path(name).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([header, *rows])


def write_files():
    """Those that the manual takes the reader to have."""
    rows, tickets = tiny.sample_rows("keywords.jsonl")[:24], tiny.sample_rows("tickets.jsonl")[:40]
    pairs = [(", ".join(row["keywords"]), row["text"]) for row in rows]
    catalogue = tiny.sample_rows("catalogue.jsonl")[:40]
    write_table("catalogue.csv", catalogue[0], (row.values() for row in catalogue))
    facts = [f"name[{row['name']}], eatType[{row['kind']}]" for row in catalogue]
    write_table(
        "devset.csv",
        ["mr", "ref"],
        zip(facts, (f"{row['name']} is a {row['kind']}." for row in catalogue), strict=True),
    )
    Path("13646.txt").write_text("\n".join(f"    There was {text}\n" * 4 for _, text in pairs[:8]), encoding="utf-8")
    tiny.write_rows(Path("conversations.jsonl"), tiny.sample_rows("dialogues.jsonl")[:12])
    write_table("products.csv", ["keywords", "description"], pairs)
    write_table("new.csv", ["keywords"], [pair[:1] for pair in pairs[:2]])
    write_table("news.csv", ["headline", "body"], pairs)
    write_table("tickets.csv", ["text", "label"], [(row["text"], row["label"]) for row in tickets])
    for name, part in (("train.csv", tickets[:30]), ("test.csv", tickets[30:])):
        write_table(name, ["text", "category"], [(row["text"], row["label"]) for row in part])
    write_table("inbox.csv", ["text"], [[row["text"]] for row in tickets])
    Path("categories.txt").write_text("\n".join({row["label"] for row in tickets}), encoding="utf-8")
    write_table("dev.tsv", ["sentence", "label"], [(row["text"], row["label"]) for row in tickets], "\t")
    colours = [(row["keywords"][0] + str(at), f"#{at:06x}") for at, row in enumerate(rows)]
    pandas.DataFrame(colours, columns=["Name", "RGB"]).to_excel("colours.xlsx", index=False)
    for name in ("book.txt", "notes.txt"):
        Path(name).write_text("\n".join(row["text"] for row in rows), encoding="utf-8")
    template = re.search(r"```\n(The _.*?)```", (ROOT / "docs/constraints.md").read_text("utf-8"), re.DOTALL)[1]
    Path("draft.txt").write_text(template)
    shutil.copy(tiny.SAMPLES / "ci.jsonl", "poems.jsonl")
    tiny.write_rows(Path("pairs.jsonl"), tiny.sample_rows("preferences.jsonl")[:16])
    orders = [
        (row["text"], row["fields"].get("name"), row["fields"].get("item")) for row in tiny.sample_rows("orders.jsonl")
    ]
    write_table("orders.csv", ["text", "name", "item"], orders[:10])
    Path("names.conll").write_text("".join(f"We O\nmet O\nthe O\n{row['keywords'][0]} B-thing\n\n" for row in rows))
    tiny.write_rows(Path("questions.jsonl"), tiny.sample_rows("help.jsonl")[:12])
    Path("corpus").mkdir()
    Path("corpus/a.jsonl.gz").write_bytes(gzip.compress(tiny.write_rows(Path("corpus.jsonl"), rows).read_bytes()))


@pytest.fixture
def shell(cli, tiny_model, monkeypatch, hub, speed_follows_size):
    for name, family in MODELS.items():
        shutil.copytree(tiny_model(family, chat=True) if name.endswith("Instruct") else tiny_model(family), name)
    write_files()
    monkeypatch.setattr("hfrecipes.api.sweep._run", lambda words: cli("run", *words).code)

    def run(*words):
        if words[0] in ("run", "check", "sweep") and "--labels" not in words:
            words += (*SHORT, *SMALL * (words[1] in ("songnet", "pretrain_gpt")))
            words += ("objective.generation.num_beams=1", "objective.candidates=1") * (words[1] == "table2text")
            words += ("--data", "sample") * ("wiki_ppl" in words[1])
        result = cli(*words)
        assert result.code == 0, f"{words}: {result.err}"

    return run


def make_missing(code, shell):
    """The default runs, and the classifier, that a block takes for granted."""
    for name, again in re.findall(r"(?<!--output )runs/([a-z_2]+)(-2)?|--output runs/(?=causal_lm --resume)", code):
        name = name or "causal_lm"
        if not Path("runs", name + again).exists() and f"run {name}" not in code.replace("run causal_lm --output", ""):
            shell("run", name)
    if CLASSIFIER in code:
        shell("run", "classify", "--output", "classifier")
        shutil.copytree("classifier/model", CLASSIFIER)


def run_line(line, shell, servers):
    words = shlex.split(LAUNCHER.sub("", line).partition(" > ")[0], comments=True)
    if words[0] == "make":
        subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)
    elif words[:2] == ["pip", "install"]:
        extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
        assert set(re.fullmatch(r"\.\[([\w,]+)]", words[2])[1].split(",")) <= extras.keys()
    elif words[0] == "curl":  # It waits for the server that the line before has started.
        patient = ["--silent", "--fail", "--noproxy", "*", "--retry", "60", "--retry-delay", "1", "--retry-connrefused"]
        # llama.cpp refuses a reply that is not UTF-8, as a random model's longer ones are not.
        words = [re.sub(r'"max_tokens": \d+', '"max_tokens": 1', word) for word in words]
        assert json.loads(subprocess.run([*words, *patient], check=True, capture_output=True).stdout)
    elif words[-1] == "&":
        program = [sys.executable, "-m"] * (words[0] == "hfrecipes")
        servers.callback(servers.enter_context(subprocess.Popen([*program, *words[:-1]])).kill)
    else:
        assert words[0] == "hfrecipes", f"This test does not know how to run: {line}"
        shell(*words[1:])


def on_a_free_port(code):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return re.sub(r"(?<=--port )\d+|(?<=127.0.0.1:)\d+", str(probe.getsockname()[1]), code)


@pytest.mark.parametrize("found", list(examples()))
def test_a_pages_commands_and_snippets_run(found, shell):
    if missing := [each for each in ("llama-server", "curl") if f"{each} " in str(found) and not shutil.which(each)]:
        pytest.skip(f"{missing[0]} is not installed")
    for at, (language, code) in enumerate(found):
        if language in ("yaml", "csv") or "RECIPE = " in code:  # A file, which the next block names.
            Path(re.search(r"\w+\.(py|yaml|csv)", found[at + 1][1])[0]).write_text(code, encoding="utf-8")
        elif language == "python":
            make_missing(code, shell)
            exec(code, {})
        else:
            with ExitStack() as servers:
                for line in on_a_free_port(code).replace("\\\n", "").splitlines():
                    if not line.startswith(SET_UP):
                        make_missing(line, shell)
                        run_line(line, shell, servers)


def test_the_manuals_objective_learns_its_task_with_no_change_to_the_package(tiny_model, tmp_path):
    page = (ROOT / "docs" / "writing-a-recipe.md").read_text(encoding="utf-8")
    (tmp_path / "capitals.py").write_text(next(code for _, code in blocks(page) if "class Capitals" in code))
    rows = [{"text": "A dog and the Cat sat"}, {"text": "The Cat ran"}]
    settings = {"model": tiny_model("distilbert"), "max_steps": 40, "learning_rate": 1e-2, "output": tmp_path / "run"}
    run = hfrecipes.run(tmp_path / "capitals.py", rows, eval_data=rows, **settings)
    assert run.generate("a dog and the cat sat")[0].output == "A dog and the Cat sat"


def test_links_lead_to_pages_and_headings():
    for page in [*PAGES, ROOT / "benchmarks" / "README.md"]:
        for target, heading in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name} links to {target}"
            if heading:
                titles = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
                assert heading in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles], page.name
