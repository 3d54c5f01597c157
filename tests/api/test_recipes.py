"""Every bundled recipe, from its sample to an export that plain transformers uses."""

import json
import random
import re
import subprocess
import sys

import pytest
import torch
import transformers as tf
from huggingface_hub import ModelCard
from peft import PeftModel

import hfrecipes
from hfrecipes.api.replay import replay
from hfrecipes.api.resolving import resolve
from hfrecipes.recipe.catalog import bundled_names, find_recipe, find_sample, load_recipe
from hfrecipes.runs import RunFolder
from tests import tiny

SCRATCH = {"width": 32, "depth": 1, "heads": 2}
CASES = [
    ("causal_lm", "llama", False),
    ("causal_lm", "gpt2", True),
    ("wiki_ppl", "gpt2", False),
    ("wiki_ppl", "qwen2", True),
    ("mlm", "roberta", False),
    ("mlm", "distilbert", True),
    ("keywords2text", "t5", False),
    ("keywords2text", "t5", True),
    ("keywords2text", "bart", True),
    ("keywords2text", "granite", False),
    ("poetry", "gemma2", False),
    ("table2text", "t5", False),
    ("poetry", "llama", True),
    ("pretrain_gpt", None, False),
    ("songnet", None, False),
    ("text2text", "gpt2", False),
    ("text2text", "bart", False),
    ("chat", "llama", True),
    ("classify", "distilbert", False),
    ("classify", "bert", True),
    ("classify", "gpt2", True),
    ("prune", "roberta", False),
    ("keywords2text_reformer", None, False),
    ("electra", None, False),
    ("coherence", "bert", False),
    ("coherence", "distilbert", True),
    ("next_sentence", "bert", False),
    ("prefer", "llama", False),
    ("prefer", "gpt2", True),
    ("extract", "llama", False),
    ("extract", "t5", True),
    ("tag", "roberta", False),
    ("tag", "bert", True),
    ("embed", "bert", False),
    ("embed", "distilbert", True),
    ("classify sample:reviews", "distilbert", False),
    ("chat sample:tools", "qwen2", False),
]
FIRST = [case for at, case in enumerate(CASES) if case[0] not in [each[0] for each in CASES[:at]]]
QUICK = [*FIRST, ("keywords2text", "granite", False), ("tag", "bert", True)]
MARKED = [pytest.param(case, marks=[] if case in QUICK else pytest.mark.slow, id=str(case)) for case in CASES]
OWN_ARCHITECTURE = ("songnet", "coherence", "next_sentence")
INPUTS = {
    "keywords2text_reformer": "春风",
    "coherence": "It rains. We stay.",
    "next_sentence": "It rains. | Stay. | Go.",
}
INPUTS |= {"mlm": "the [MASK] hive", "keywords2text": "dog, ball", "songnet": "忆江南", "table2text": "kind: mug"}


@pytest.fixture(scope="module")
def runs(tiny_model, tmp_path_factory):
    """Each case is trained when a test first asks for it."""
    done = {}

    def get(case):
        name, family, lora = case
        recipe, _, sample = name.partition(" ")
        if case not in done:
            rows = tiny.sample_rows(find_sample(load_recipe(find_recipe(recipe)), sample).name)
            rows = sorted(random.Random(0).sample(rows, 24), key=lambda row: len(str(row)))[:12]
            settings = {"max_steps": 12, "learning_rate": 3e-3, "warmup_steps": 1, "disable_tqdm": True}
            # So few steps teach a random model only the rows that it sees. Short ones are quick to write.
            settings |= {"per_device_train_batch_size": 4, "eval_data": rows[:3]}
            model, folder = tiny_model(family) if family else SCRATCH, tmp_path_factory.mktemp(recipe)
            done[case] = hfrecipes.run(recipe, rows, model=model, lora=lora, output=folder, **settings)
        return done[case]

    return get


def snippets(run):
    card = (run.path / "model" / "README.md").read_text(encoding="utf-8")
    return re.findall(r"```python\n(.*?)```", card, re.DOTALL)


def test_every_recipe_has_a_case():
    assert {case[0].split()[0] for case in CASES} == set(bundled_names())


@pytest.mark.parametrize("case", MARKED)
def test_a_recipe_learns_reloads_scores_and_generates(case, runs):
    run = hfrecipes.load(runs(case).path)
    metrics, record = run.metrics, json.loads((run.path / "run.json").read_text())
    assert record["status"] == "done"
    assert metrics["tuned"]["loss"] < metrics["base"]["loss"]
    assert metrics["verdict"]["metric"] in metrics["base"].keys() & metrics["tuned"].keys()
    counts = metrics["data"]
    assert counts["rows"] <= counts["train_rows"] + sum(counts["dropped"].values()) <= counts["rows"] + 3
    assert metrics["train"]["steps"] == 12
    assert metrics["train"]["tokens"] > 0
    again = run.evaluate()
    assert again.pop("scoring")["rows"] == counts["eval_rows"]
    assert again == pytest.approx(metrics["tuned"])
    if "bleu" not in again and "distinct_1" not in again:  # Writing it all once more would take long.
        curve = {each.pop("step"): each for each in replay(resolve(run.path, {}), RunFolder(run.path))}
        assert curve[metrics["train"]["best_step"] or 12] == pytest.approx(metrics["tuned"], rel=1e-4)
    (found,) = run.generate(INPUTS.get(case[0], "The"), form="haiku" if case[0] == "poetry" else None)
    assert found.status != "refused"
    files = (path for path in (run.path / "model").rglob("*") if path.is_file())
    assert {path.suffix for path in files} <= {".json", ".safetensors", ".md", ".jinja", ".svg"}
    library = ModelCard.load(run.path / "model" / "README.md").data.library_name
    assert library.replace("-", "_") in snippets(run)[0]


@pytest.mark.parametrize("case", [MARKED[at] for at in (0, 4, 6, 10, 14, 17, 18, 22, 26, 29)])
def test_a_second_sample_can_be_asked_for(case, runs):
    samples = runs(case).generate(INPUTS.get(case[0], "The"), samples=2, form="haiku" if case[0] == "poetry" else None)
    assert [each.status != "refused" for each in samples] == [True, True]


@pytest.mark.parametrize(
    "case", [each for each in MARKED if each.values[0][2] and each.values[0][0] not in OWN_ARCHITECTURE]
)
def test_the_merged_export_equals_the_adapter_on_its_base(case, runs, tiny_model):
    run = runs(case)
    config = tf.AutoConfig.from_pretrained(run.path / "model")
    own = getattr(tf, config.architectures[0])
    batch = tiny.collate(tiny.random_examples(case[1], [9, 9]))
    batch = batch | {"decoder_input_ids": batch["input_ids"]} if config.is_encoder_decoder else batch
    del batch["labels"]
    base = own.from_pretrained(tiny_model(case[1]), config=config)
    untuned = base(**batch)[0]
    adapted = PeftModel.from_pretrained(base, run.path / "adapter")(**batch)[0]
    assert not torch.allclose(adapted, untuned, atol=1e-2)
    torch.testing.assert_close(own.from_pretrained(run.path / "model")(**batch)[0], adapted, atol=1e-4, rtol=1e-4)


def test_each_cards_snippet_generates_in_a_process_without_hfrecipes(runs, pytestconfig):
    cases = CASES if pytestconfig.getoption("--slow") else QUICK
    jobs = [(str(runs(case).path), snippets(runs(case))[0]) for case in cases if case[0] not in OWN_ARCHITECTURE]
    script = (
        "import json, os, sys\n"
        "sys.modules['hfrecipes'] = None\n"
        "for folder, code in json.load(sys.stdin):\n"
        "    os.chdir(folder)\n"
        "    exec(code, {'print': lambda text: print('printed:', repr(text))})\n"
    )
    done = subprocess.run([sys.executable, "-c", script], input=json.dumps(jobs), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count("printed:") == len(jobs)


@pytest.mark.slow
def test_every_run_reloads_scores_and_generates_in_a_new_process(runs):
    cases = {case[0]: case for case in CASES}.values()
    jobs = [
        (str(runs(case).path), INPUTS.get(case[0], "The"), case[0] in OWN_ARCHITECTURE and snippets(runs(case))[0])
        for case in cases
    ]
    script = (
        "import hfrecipes, json, os, sys\n"
        "for folder, text, code in json.load(sys.stdin):\n"
        "    run = hfrecipes.load(folder)\n"
        "    (found,) = run.generate(text, form='haiku' if 'poetry' in folder else None)\n"
        "    print(json.dumps([run.evaluate(objective={'metrics': []})['loss'], found.status != 'refused']))\n"
        "    os.chdir(folder)\n"
        "    exec(code or '', {'print': str})\n"
    )
    done = subprocess.run([sys.executable, "-c", script], input=json.dumps(jobs), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    expected = [[pytest.approx(runs(case).metrics["tuned"]["loss"], rel=1e-4), True] for case in cases]
    assert [json.loads(line) for line in done.stdout.splitlines()] == expected


@pytest.mark.parametrize(
    ("case", "holds"),
    [
        (CASES[6], lambda text: "dog" in text.lower() and "river" in text.lower()),
        (CASES[9], lambda text: "dog" in text.lower() and "river" in text.lower()),
        (CASES[10], lambda text: len(text.strip().split("\n")) == 2),
        (CASES[14], lambda text: re.fullmatch(r"(\w{5}，\w{5}。){2}", text)),
    ],
)
def test_the_cards_constrained_snippet_keeps_its_promise(case, holds, runs, monkeypatch):
    monkeypatch.chdir(runs(case).path)
    printed = []
    exec("\n".join(snippets(runs(case))), {"print": printed.append})
    assert holds(printed[-1])


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("lora", [False, True])
def test_new_tokens_are_learned_with_a_tied_or_an_untied_head(family, lora, tiny_model, tmp_path):
    rows = [{"text": "the dog ZORP"}] * 2
    model = {"name": tiny_model(family, vocab_size=600), "new_tokens": [" ZORP"]}
    settings = {"max_steps": 30, "learning_rate": 2e-2, "lora": lora, "bf16": False}
    run = hfrecipes.run("causal_lm", rows, eval_data=rows, model=model, output=tmp_path / "run", **settings)
    tokenizer = tf.AutoTokenizer.from_pretrained(run.path / "model")
    logits = tf.AutoModelForCausalLM.from_pretrained(run.path / "model")(
        **tokenizer("the dog", return_tensors="pt")
    ).logits
    assert logits[0, -1].argmax() == tokenizer.convert_tokens_to_ids(" ZORP") == 600
