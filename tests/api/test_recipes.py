"""Every bundled recipe, from its sample to its exports, the server and plain transformers."""

import json
import random
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers as tf
from huggingface_hub import ModelCard
from peft import PeftModel
from safetensors.torch import load_file

import hfrecipes
from hfrecipes import objectives
from hfrecipes.api.evaluation import examples_to_score, replay
from hfrecipes.api.request import resolve
from hfrecipes.evaluate.scores import score
from hfrecipes.export.catalog import FORMATS
from hfrecipes.modeling.opening import open_model
from hfrecipes.recipe.catalog import bundled_names, find_recipe, find_sample, load_recipe
from hfrecipes.report.brief import run_summary
from hfrecipes.runs.folder import RunFolder
from hfrecipes.tasks.base import load_for_use
from hfrecipes.tasks.dataset import Examples
from tests import tiny
from tests.report.test_wording import screen_lines
from tests.serve.test_serve import serving
from tests.shared_runs import DIALOGUES, REPLIES

SCRATCH = {"width": 32, "depth": 1, "heads": 2}
STEPS = 25
ONE_LAYER = {"num_hidden_layers": 1}
SIZES = {"gemma2": {"query_pre_attn_scalar": 16}, "t5": {"num_layers": 1}, "bart": {}}


class Case(NamedTuple):
    name: str
    """The recipe, and then any kind of rows but its sample's."""
    family: str | None
    lora: bool = False

    @property
    def recipe(self):
        return self.name.split()[0]

    def __str__(self):
        return f"{self.name}-{self.family}-{'lora' if self.lora else 'plain'}"


# The families that each is trained on plainly and with LoRA. None is from scratch.
FAMILIES = {
    "causal_lm": ("llama", "gpt2"),
    "wiki_ppl": ("gpt2", "qwen2"),
    "mlm": ("roberta", "distilbert"),
    "keywords2text": ("t5", "granite"),
    "poetry": ("gemma2", "llama"),
    "table2text": ("t5", "gpt2"),
    "text2text": ("gpt2", "bart"),
    "chat": ("qwen2", "llama"),
    "prefer": ("qwen2", "qwen2"),
    "extract": ("gpt2", "llama"),
    "classify": ("distilbert", "gpt2"),
    "classify several": ("distilbert", "bert"),
    "classify number": ("bert", "distilbert"),
    "classify pair": ("bert", "distilbert"),
    "tag": ("roberta", "bert"),
    "embed": ("bert", "distilbert"),
    "coherence": ("bert", "distilbert"),
    "pretrain_gpt": (None,),
    "songnet": (None,),
    "keywords2text_reformer": (None,),
    "electra": (None,),
    "next_sentence": ("bert",),
    "prune": ("roberta",),
}
CASES = [Case(name, family, bool(at)) for name, families in FAMILIES.items() for at, family in enumerate(families)]
PLAIN = [case for case in CASES if not case.lora]
SLOW = [Case("chat tools", "qwen2"), Case("classify", "bert", True)]
GGUF_FAMILIES, CTRANSLATE2_FAMILIES = ("llama", "qwen2", "gemma2"), ("llama", "qwen2", "gemma2", "gpt2", "t5", "bart")
OWN_ARCHITECTURE = ("songnet", "coherence", "next_sentence")
INPUTS = {
    "keywords2text_reformer": "春风",
    "coherence": "It rains. We stay.",
    "next_sentence": "It rains. | Stay. | Go.",
}
INPUTS |= {"mlm": "the [MASK] hive", "keywords2text": "dog, ball", "songnet": "忆江南", "table2text": "kind: mug"}
# Searching is slow with a random model, and so is learning a long text.
CONTINUING = ("causal_lm", "wiki_ppl", "pretrain_gpt")
ROWS = {name: [{"text": "The dog runs in the park with a red ball."}] * 2 for name in CONTINUING}
ROWS["poetry"] = [{"title": "Rain", "text": "The dog is in the rain\nA man is on the train"}] * 2
ROWS["table2text"] = [{"kind": kind, "text": f"This is a {kind} for you."} for kind in ("mug", "pan")]
ROWS["extract"] = [{"text": f"A {kind} for me", "fields": {"kind": kind}} for kind in ("mug", "pan")]
WORDS = [text.split() for text in ("dog in a", "a dog in", "in a dog", "a in a")]
ROWS["tag"] = [{"tokens": words, "tags": ["B-pet" if word == "dog" else "O" for word in words]} for words in WORDS]
ROWS["chat"] = DIALOGUES[::3]
ROWS["prefer"] = [{"prompt": asked, "chosen": said, "rejected": "No."} for asked, said in [*REPLIES.items()][::3]]
SETTINGS = {name: {"objective.generation.max_new_tokens": 8} for name in CONTINUING}
SETTINGS["prefer"] = {"learning_rate": 1e-4}
SETTINGS["table2text"] = {"objective.candidates": 1, "objective.generation.num_beams": 1}


def marked(cases, slow=()):
    return [pytest.param(case, id=str(case), marks=[pytest.mark.slow] * (case in slow)) for case in [*cases, *slow]]


def rows_for(case):
    """A few short ones, which a random model learns by heart."""
    kind = case.name.partition(" ")[2]
    sample = {"several": "sample:reviews", "tools": "sample:tools"}.get(kind, "")
    rows = tiny.sample_rows(find_sample(load_recipe(find_recipe(case.recipe)), sample).name)
    if case.recipe in ("classify", "prune", "embed"):
        rows = sorted(random.Random(0).sample(rows, 24), key=lambda row: len(str(row)))[:8]
    else:
        rows = ROWS.get(case.name) or sorted(rows, key=lambda row: len(str(row)))[:2]
    if kind == "number":
        return [row | {"label": at / 3} for at, row in enumerate(rows)]
    if kind == "pair":  # Only the second text tells the label.
        return [row | {"text": rows[at % 2]["text"], "text_pair": row["text"]} for at, row in enumerate(rows)]
    return rows


def train(case, model, folder):
    settings = {"max_steps": STEPS, "learning_rate": 3e-2 if case.lora else 1e-2, "warmup_steps": 1, "bf16": False}
    settings |= {"per_device_train_batch_size": 8, "eval_steps": STEPS, "save_steps": STEPS, "disable_tqdm": True}
    rows, settings = rows_for(case), settings | SETTINGS.get(case.recipe, {})
    if case.recipe == "prune":  # Its checkpoint is picked by validation rows that give no verdict.
        settings["test_data"] = rows
    return hfrecipes.run(case.recipe, rows, eval_data=rows, model=model, lora=case.lora, output=folder, **settings)


@pytest.fixture(scope="module")
def runs(tiny_model, tmp_path_factory):
    """Each case is trained when a test first asks for it."""
    done = {}

    def base(case):
        if case.recipe == "prefer":  # It only chooses between replies that a model can already write.
            return str(get(Case("chat", case.family)).path / "model")
        model = tiny_model(case.family, **SIZES.get(case.family, ONE_LAYER)) if case.family else SCRATCH
        if case.name == "classify pair":  # DistilBERT's tokenizer gives token types too, and its model takes none.
            model = str(shutil.copytree(model, tmp_path_factory.mktemp("pair") / "base"))
            names = ["input_ids", "token_type_ids", "attention_mask"]
            tf.AutoTokenizer.from_pretrained(model, model_input_names=names).save_pretrained(model)
        return model

    def get(case):
        if case not in done:
            done[case] = train(case, base(case), tmp_path_factory.mktemp(case.recipe))
        return done[case]

    return get


def request_for(case):
    """An input, and the options that it needs."""
    given = {"text": "The", "text_pair": "A"} if case.name == "classify pair" else INPUTS.get(case.recipe, "The")
    return given, {"form": "haiku"} if case.recipe == "poetry" else {}


def formats_for(case):
    if case.recipe in ("classify", "prune", "tag", "embed"):
        return ["onnx"]
    family = "gpt2" if case.recipe == "pretrain_gpt" else case.family
    return ["gguf"] * (family in GGUF_FAMILIES) + ["ctranslate2"] * (family in CTRANSLATE2_FAMILIES)


def export_damaged(run, made, monkeypatch):
    """The same files, with noise where they hold the embeddings."""
    model = tf.AutoModel.from_pretrained(run.path / "model")
    embeddings = model.get_input_embeddings().weight.detach().numpy().astype("f2" if made.size == "f16" else "f4")
    noise = np.random.default_rng(0).normal(0, 1, embeddings.shape).astype(embeddings.dtype)

    def write(spec, size, folder, *, chat):
        shutil.copytree(made.path, folder, dirs_exist_ok=True)
        (weights,) = folder.glob("model.*")
        weights.write_bytes(weights.read_bytes().replace(embeddings.tobytes(), noise.tobytes()))

    with monkeypatch.context() as patch:
        patch.setattr(FORMATS[made.format], "write", write)
        return run.export(made.format)


def snippets(run):
    card = (run.path / "model" / "README.md").read_text(encoding="utf-8")
    return re.findall(r"```python\n(.*?)```", card, re.DOTALL)


def test_every_recipe_has_a_case():
    assert {case.recipe for case in CASES} == set(bundled_names())


@pytest.mark.parametrize("case", marked(CASES, SLOW))
@pytest.mark.slow_except("-plain$", "^(chat|keywords2text|classify several)-.*lora")
def test_a_recipe_is_trained_served_and_exported_and_a_damaged_export_scores_worse(case, runs, monkeypatch):
    run, (given, options) = runs(case), request_for(case)
    assert run.metrics["tuned"]["loss"] < run.metrics["base"]["loss"]
    assert (run.path / "adapter").is_dir() == case.lora
    (expected,) = run.generate(given, seed=0, **options)
    with serving(run) as served:
        status, answer = served.post({"inputs": [given], "options": {"seed": 0, **options}})
    assert status == 200 and expected.status != "refused"
    assert [(each["output"], each["status"]) for each in answer["outputs"]] == [(expected.output, expected.status)]

    monkeypatch.setattr("hfrecipes.export.scoring.PLACES", 20)
    spec = open_model(hfrecipes.Pretrained(str(run.path / "model")))
    assert [name for name, each in FORMATS.items() if not each.unfit(spec)] == formats_for(case)
    for name in formats_for(case):
        if name == "gguf" and not shutil.which("llama-server"):
            continue
        made = run.export(name)
        assert made.problems == [] and made.agreement >= (1 if name == "onnx" else 0.6)
        assert made.metrics[made.metric] == pytest.approx(made.reference[made.metric], rel=0.2)
        free = {"free": True} if case.recipe == "poetry" else {}  # Its guarantee would be left to model/.
        assert run.generate(given, engine=name, **free)[0].status != "refused"
        if case.recipe == "embed":
            modules = json.loads((made.path / "modules.json").read_text())
            assert (made.path / modules[1]["path"] / "config.json").is_file()
        damaged = export_damaged(run, made, monkeypatch)
        assert damaged.metrics[made.metric] < made.metrics[made.metric] and damaged.lost_quality


@pytest.mark.parametrize("name", [name for name, families in FAMILIES.items() if len(families) == 1])
def test_the_other_recipes_refuse_lora(name, tiny_model, tmp_path):
    (family,) = FAMILIES[name]
    with pytest.raises(hfrecipes.UserError, match=r"--lora|LoRA"):
        train(Case(name, family, lora=True), tiny_model(family) if family else SCRATCH, tmp_path / "run")


@pytest.mark.parametrize("case", marked([case for case in PLAIN if case.name != "poetry"], [Case("poetry", "gemma2")]))
def test_overriding_with_plain_super_changes_no_batch_or_score(case, runs):
    resolved, built = resolve(runs(case).path, {}), []
    bundled = resolved.recipe.objective

    class Overriding(type(bundled)):
        def build_task(self, spec):
            built.append(spec)
            return super().build_task(spec)

        def encode(self, row, spec, *, scoring):
            return super().encode(row, spec, scoring=scoring)

        def collate(self, examples, spec):
            return super().collate(examples, spec)

        def predict(self, model, spec, rows, options):
            return super().predict(model, spec, rows, options)

    recipe = replace(resolved.recipe, objective=Overriding(**vars(bundled)))
    plain, overridden = (examples_to_score(each, None) for each in (resolved, replace(resolved, recipe=recipe)))
    model = load_for_use(plain.task, resolved.device)
    expected, found = (score(model, each, "", samples=True) for each in (plain, overridden))
    assert found == expected and found.outputs
    to_train = [Examples(each.table, each.recipe, each.task, seed=0, scoring=False) for each in (plain, overridden)]
    for pair in (to_train, (plain, overridden)):
        torch.testing.assert_close(*(each.batch(range(len(each)), "cpu") for each in pair), rtol=0, atol=0)
    assert len(built) == (2 if case.recipe == "prefer" else 1)  # Its reference model has a task too.


def test_every_objective_has_a_case():
    used = {type(load_recipe(find_recipe(case.recipe)).recipe.objective).__name__ for case in PLAIN}
    assert used == set(objectives.__all__) - {"Encoded", "Objective", "Prediction"}


@pytest.mark.parametrize("case", marked([case for case in PLAIN if " " not in case.name], SLOW))
def test_a_run_reloads_and_scores_as_it_recorded(case, runs):
    run = hfrecipes.load(runs(case).path)
    metrics, record = run.metrics, json.loads((run.path / "run.json").read_text())
    assert record["status"] == "done"
    assert metrics["verdict"]["metric"] in metrics["base"].keys() & metrics["tuned"].keys()
    counts = metrics["data"]
    assert counts["rows"] <= counts["train_rows"] + sum(counts["dropped"].values()) <= counts["rows"] + 3
    assert metrics["train"]["steps"] == STEPS
    assert metrics["train"]["tokens"] > 0
    again = run.evaluate()
    assert again.pop("scoring")["rows"] == counts["eval_rows"]
    assert again == pytest.approx(metrics["tuned"])
    if case.recipe == "classify" and metrics["stages"][0]["name"] == "labels":  # Its head is fitted again at the end.
        own = run.path / "adapter" if (run.path / "adapter").exists() else run.path / "model"
        (file,) = own.glob("*.safetensors")
        exported, last = load_file(file), load_file(run.path / "checkpoints" / f"checkpoint-{STEPS}" / file.name)
        changed = [name for name in exported if not torch.equal(exported[name], last[name])]
        assert sorted(name.split(".")[-2:] for name in changed) == [["classifier", "bias"], ["classifier", "weight"]]
    elif "bleu" not in again and "distinct_1" not in again:  # Writing it all once more would take long.
        curve = {each.pop("step"): each for each in replay(resolve(run.path, {}), RunFolder(run.path))}
        assert curve[metrics["train"]["best_step"] or STEPS] == pytest.approx(metrics["tuned"], rel=1e-4)
    files = (path for path in (run.path / "model").rglob("*") if path.is_file())
    assert {path.suffix for path in files} <= {".json", ".safetensors", ".md", ".jinja", ".svg"}
    library = ModelCard.load(run.path / "model" / "README.md").data.library_name
    assert library.replace("-", "_") in snippets(run)[0]


@pytest.mark.parametrize("case", marked(PLAIN))
def test_the_summary_fits_a_screen_with_samples_and_right_answers(case, runs, monkeypatch):
    monkeypatch.chdir(runs(case).path.parent)
    folder = RunFolder(Path(runs(case).path.name))
    text, samples = run_summary(folder, "hfrecipes", case.recipe, False), folder.read_lines("samples.jsonl")[:3]
    assert screen_lines(text) <= 24
    said = {"coherence": "order score", "electra": "suspects"}.get(case.recipe, "model")
    assert len(re.findall(rf"^  {said}[:,]", text, re.MULTILINE)) == len(samples) > 0
    if case.recipe not in ("coherence", "electra", "songnet"):  # These have no one right answer.
        assert len(re.findall(r"^  (wanted|actual|chosen|model, right):", text, re.MULTILINE)) == len(samples)
    assert ("perplexity" in text.lower()) == (runs(case).metrics["verdict"]["metric"] == "perplexity")
    assert '{"' not in text
    if case.recipe in ("prefer", "songnet"):  # Their answers are lists, or may be.
        assert all(row["reference"] for row in folder.read_optional("analysis.json")["worst"])


SAMPLING = ("causal_lm", "mlm", "keywords2text", "poetry", "songnet", "chat", "classify", "keywords2text_reformer")


@pytest.mark.parametrize(
    "case", marked([case for case in PLAIN if case.name in (*SAMPLING, "next_sentence", "extract")])
)
def test_a_second_sample_can_be_asked_for(case, runs):
    given, options = request_for(case)
    samples = runs(case).generate(given, samples=2, **options)
    assert [each.status != "refused" for each in samples] == [True, True]


@pytest.mark.parametrize("case", marked([case for case in CASES if case.lora and case.recipe not in OWN_ARCHITECTURE]))
@pytest.mark.slow_except("^(chat|keywords2text|extract|classify several|tag)-")
def test_the_merged_export_equals_the_adapter_on_its_base(case, runs):
    run = runs(case)
    config = tf.AutoConfig.from_pretrained(run.path / "model")
    own = getattr(tf, config.architectures[0])
    batch = tiny.collate(tiny.random_examples(case.family, [9, 9]))
    batch = batch | {"decoder_input_ids": batch["input_ids"]} if config.is_encoder_decoder else batch
    del batch["labels"]
    base = own.from_pretrained(resolve(run.path, {}).base.name, config=config)
    untuned = base(**batch)[0]
    adapted = PeftModel.from_pretrained(base, run.path / "adapter")(**batch)[0]
    assert not torch.allclose(adapted, untuned, atol=1e-3)
    torch.testing.assert_close(own.from_pretrained(run.path / "model")(**batch)[0], adapted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_cards_snippet_generates_in_a_process_without_hfrecipes(runs, lora):
    cases = [case for case in CASES if case.lora == lora]
    jobs = [(str(runs(case).path), snippets(runs(case))[0]) for case in cases if case.recipe not in OWN_ARCHITECTURE]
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
    cases = [case for case in PLAIN if " " not in case.name]
    jobs = [
        (
            str(runs(case).path),
            INPUTS.get(case.recipe, "The"),
            case.recipe in OWN_ARCHITECTURE and snippets(runs(case))[0],
        )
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
        (Case("keywords2text", "t5"), lambda text: "dog" in text.lower() and "river" in text.lower()),
        (Case("keywords2text", "granite", True), lambda text: "dog" in text.lower() and "river" in text.lower()),
        (Case("poetry", "gemma2"), lambda text: len(text.strip().split("\n")) == 2),
        (Case("songnet", None), lambda text: re.fullmatch(r"(\w{5}，\w{5}。){2}", text)),
    ],
)
def test_the_cards_constrained_snippet_keeps_its_promise(case, holds, runs, monkeypatch):
    monkeypatch.chdir(runs(case).path)
    printed = []
    exec("\n".join(snippets(runs(case))), {"print": printed.append})
    assert holds(printed[-1])


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.slow_except("True-gpt2", "False-llama")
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
