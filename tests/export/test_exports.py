"""An export is scored in its own engine, and appears whole or not at all."""

import json
import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as tf

import hfrecipes
from hfrecipes.export.catalog import FORMATS
from hfrecipes.language.keywords import covers
from hfrecipes.modeling.export import config_for_all
from hfrecipes.modeling.opening import open_model
from hfrecipes.report.exports import export_verdict
from hfrecipes.runs.exports import current_exports
from hfrecipes.runs.folder import RunFolder
from tests import tiny
from tests.shared_runs import REPLIES, needs_llama_cpp

FOR_CHAT = ["ctranslate2", pytest.param("gguf", marks=needs_llama_cpp)]


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("to", FOR_CHAT)
def test_a_chat_model_gives_its_replies_in_the_engine_and_the_card_says_so(chat_run, copy_of, cli, to):
    run = copy_of(chat_run)
    card = run.path / "model" / "README.md"
    card.write_text(card.read_text() + "\nMy own words.\n")
    found = json.loads(cli("export", run.path, "--to", to, "--json").out)
    assert (found["agreement"], found["metrics"], found["reference"]) == (1, {"rouge_l": 1}, {"rouge_l": 1})
    assert (found["problems"], found["lost_quality"]) == ([], False)
    files = [path for path in (run.path / found["path"]).iterdir() if path.name != "export.json"]
    assert found["bytes"] == sum(path.stat().st_size for path in files)
    assert [each.output for each in run.generate(list(REPLIES), engine=to)] == list(REPLIES.values())
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        many = run.generate(list(REPLIES) * 5, engine=to, batch_size=20)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)
    assert [each.output for each in many] == list(REPLIES.values()) * 5
    assert [each.status for each in run.generate(list(REPLIES), engine=to, max_new_tokens=2)] == ["cut_off"] * 4
    sampled = run.generate("Hello", engine=to, samples=8, temperature=3.0, max_new_tokens=3, seed=0)
    assert len({each.output for each in sampled}) > 1
    smaller = run.export(to, FORMATS[to].sizes[1])
    assert smaller.bytes < found["bytes"] and smaller.larger == found["size"]
    for page in (card.read_text(), (run.path / "report.html").read_text()):
        assert page.count(">Exports<") + page.count("## Exports") == 1
        assert f"{to}-{found['size']} has lost no more than a point" in page and smaller.name in page
    assert "My own words." in card.read_text()
    refused = cli("generate", run.path, "Hi", "--engine", smaller.path, "--set", "typical_p=0.5", "--temperature", 1)
    assert refused.code == 2 and "has no setting typical_p" in refused.err


@pytest.mark.parametrize("to", FOR_CHAT)
def test_a_wrong_template_and_a_missing_stop_token_are_caught(chat_run, copy_of, cli, monkeypatch, tmp_path, to):
    run, write = copy_of(chat_run), type(FORMATS[to]).write

    def write_spoiled(self, spec, size, folder, *, chat):
        source = shutil.copytree(spec.location, tmp_path / "spoiled")
        template = source / "chat_template.jinja"
        template.write_text(template.read_text().replace("assistant\n", "model\n"))
        edit(source / "generation_config.json", eos_token_id=2)
        write(self, open_model(hfrecipes.Pretrained(str(source))), size, folder, chat=chat)

    monkeypatch.setattr(type(FORMATS[to]), "write", write_spoiled)
    result = cli("export", run.path, "--to", to)
    assert result.code == 1 and result.out.startswith("Do not ship")
    assert "chat template or tokenizer gives other tokens than in training, for 4 of 4 prompts" in result.out
    assert "It does not stop at <|done|>." in result.out
    assert "Do not ship" in cli("generate", run.path, "Hi", "--engine", to).err


def test_an_export_that_lost_quality_names_the_next_size(chat_run, copy_of, cli, monkeypatch, tiny_model):
    run, write = copy_of(chat_run), type(FORMATS["ctranslate2"]).write
    untrained = tiny_model("llama", chat=True)

    def write_untrained(self, spec, size, folder, *, chat):
        write(self, open_model(hfrecipes.Pretrained(untrained)), size, folder, chat=chat)
        shutil.copy(run.path / "model" / "generation_config.json", folder)

    monkeypatch.setattr(type(FORMATS["ctranslate2"]), "write", write_untrained)
    said = cli("export", run.path, "--to", "ctranslate2", "--quantize", "int8").out
    assert said.startswith("ctranslate2-int8 has lost quality.") and "The next size up is fp32." in said
    assert said.endswith("--to ctranslate2 --quantize fp32\n")

    unclear = replace(current_exports(RunFolder(run.path))[0], interval=[-0.087, 0.017])
    assert export_verdict(unclear).startswith("ctranslate2-int8 may have lost quality.")


OWN_PREDICT = """
from dataclasses import replace


class Mine(type(RECIPE.objective)):
    def predict(self, model, spec, rows, options):
        %s
        return super().predict(model, spec, rows, options)


RECIPE = replace(RECIPE, objective=Mine(**vars(RECIPE.objective)))
"""


@pytest.mark.parametrize("uses_torch", [False, True])
def test_an_export_is_scored_on_its_own_answers_under_a_users_predict(chat_run, copy_of, monkeypatch, uses_torch):
    run = copy_of(chat_run)
    with (run.path / "recipe.py").open("a") as recipe:
        recipe.write(OWN_PREDICT % ("model.eval()" if uses_torch else "pass"))
    run = hfrecipes.load(run.path)
    made = run.export("ctranslate2")
    assert ("logits and without Mine.predict" in made.method) == uses_torch
    assert made.metrics == made.reference and (uses_torch or made.metrics == {"rouge_l": 1})
    monkeypatch.setattr(FORMATS["ctranslate2"].engine, "generate", lambda _, prompts, *rest: [[80]] * len(prompts))
    assert run.export("ctranslate2").metrics[made.metric] < 0.1
    assert run.generate("Good night", engine=made.name)[0].output != REPLIES["Good night"]


@pytest.mark.parametrize(
    ("family", "to", "size"),
    [
        ("llama", "ctranslate2", "int8"),
        ("t5", "ctranslate2", "int8"),
        pytest.param("llama", "gguf", "q8_0", marks=needs_llama_cpp),
    ],
)
def test_what_an_engine_writes_does_not_depend_on_the_batch(tmp_path, family, to, size):
    sizes = {"hidden_size": 256, "num_hidden_layers": 4} if family == "llama" else {}  # Enough sums for some to tip.
    model, tokenizer = tiny.model_for(family, **sizes), tiny.tokenizer_for(family)
    broken = [token for token in range(640) if token >= 600 or not tokenizer.decode(token).isascii()]
    model.lm_head.weight.data[broken] = 0  # llama-server withholds an output that has half a character.
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    spec = open_model(hfrecipes.Pretrained(str(tmp_path / "model")))
    (folder := tmp_path / "export").mkdir()
    FORMATS[to].write(spec, size, folder, chat=False)
    texts = [row["text"] for row in tiny.sample_rows("keywords.jsonl")[:24]]
    prompts = [spec.tokenizer(f"{texts[0]} {text}")["input_ids"] for text in texts] + [[0], [0, 80], [80] * 150]
    config = tf.GenerationConfig(max_new_tokens=30, do_sample=False, eos_token_id=2)
    with closing(FORMATS[to].engine(folder, spec)) as engine:
        alone = [engine.generate([prompt], config)[0] for prompt in prompts]
        assert engine.generate(prompts[::-1], config)[::-1] == alone and all(alone)
        config.suppress_tokens = alone[0]
        assert not set(engine.generate(prompts[:1], config)[0]) & set(alone[0])


def test_ctranslate2s_beams_go_on_as_long_as_those_of_transformers(tiny_model, tmp_path):
    """Two short answers end before the long one, which is the likeliest."""
    long = "a dog in the"
    targets = [long] * 6 + ["a dog", "a dog in"] * 2
    rows = [{"source": "go", "target": target} for target in targets]
    settings = {"max_steps": 100, "learning_rate": 1e-2, "per_device_train_batch_size": 10, "bf16": False}
    run = hfrecipes.run("text2text", rows, eval_data=rows, model=tiny_model("t5"), output=tmp_path / "r", **settings)
    engine = run.export("ctranslate2").name
    for early_stopping in (False, True):
        options = {"beams": 2, "config": {"early_stopping": early_stopping}}
        (expected,), (found,) = run.generate("go", **options), run.generate("go", engine=engine, **options)
        assert found.output == expected.output and (found.output == long) != early_stopping


def test_a_failed_export_leaves_the_earlier_one(chat_run, copy_of, monkeypatch):
    run = copy_of(chat_run)
    path = run.export("ctranslate2").path
    before = {each.name: each.read_bytes() for each in path.iterdir()}
    monkeypatch.setattr(FORMATS["ctranslate2"].engine, "generate", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run.export("ctranslate2")
    assert list(path.parent.iterdir()) == [path]
    assert {each.name: each.read_bytes() for each in path.iterdir()} == before


def test_a_classifier_keeps_its_labels_and_confidence_in_onnx(classifier_run, copy_of, monkeypatch):
    onnxruntime, run = pytest.importorskip("onnxruntime"), copy_of(classifier_run)
    made = run.export("onnx", "int8")
    assert made.reference["accuracy"] == pytest.approx(run.metrics["tuned"]["accuracy"])
    assert made.agreement >= 0.9 and not made.problems
    texts = ["Where is my parcel?", "a", "I was charged twice for the same order, and I want my money back. " * 3]
    for own, exported in zip(run.generate(texts), run.generate(texts, engine="onnx-int8"), strict=True):
        assert exported.confidence == pytest.approx(own.confidence, abs=0.05)
    # With nothing but the folder.
    inputs = tf.AutoTokenizer.from_pretrained(made.path)(texts, padding=True, return_tensors="pt")
    session = onnxruntime.InferenceSession(made.path / "model.onnx")
    (logits,) = session.run(None, {name: values.numpy() for name, values in inputs.items()})
    expected = tf.AutoModelForSequenceClassification.from_pretrained(run.path / "model")(**inputs).logits
    torch.testing.assert_close(torch.from_numpy(logits), expected, atol=0.15, rtol=0)
    monkeypatch.chdir(made.path)
    exec((made.path / "README.md").read_text().split("```")[1].removeprefix("python"), snippet := {})
    assert snippet["outputs"].shape == (1, 4)
    # Neither there nor here does an answer depend on the batch.
    first = {name: values[:1, : inputs["attention_mask"][0].sum()].numpy() for name, values in inputs.items()}
    np.testing.assert_allclose(session.run(None, first)[0], logits[:1], atol=1e-6)
    texts = [row["text"] for row in tiny.sample_rows("keywords.jsonl")[:32]]
    assert run.generate(texts, engine="onnx-int8") == run.generate(texts, engine="onnx-int8", batch_size=1)
    assert {"id2label", "calibration"} <= json.loads((made.path / "config.json").read_text()).keys()
    assert b"site-packages" not in (made.path / "model.onnx").read_bytes()


def test_keywords_stay_guaranteed_with_an_engine_and_the_command_says_how(t5_run, copy_of, cli, hub):
    run = copy_of(t5_run)
    made = run.export("ctranslate2")
    assert "with 4 beams and with the constraint off" in made.method
    greedy = {"beams": 1, "free": True, "max_new_tokens": 6}
    assert run.generate("dog, park", engine=made.name, **greedy) == run.generate("dog, park", **greedy)
    result = cli("generate", run.path, "dog, park", "--engine", made.name)
    assert covers(result.out, "dog") and covers(result.out, "park")
    assert "written by the run's model/, so the guarantee holds" in result.err
    assert cli("push", run.path, "me/words", "--export", made.name).code == 0
    assert hub.files["ctranslate2-fp32/model.bin"] == (made.path / "model.bin").read_bytes()
    assert not [name for name, content in hub.files.items() if str(run.path).encode() in content]

    shutil.copy(tiny.save_model("t5", run.path / "other") + "/model.safetensors", run.path / "model")
    assert "was made from other weights" in cli("generate", run.path, "dog", "--engine", made.name).err


def test_a_model_that_a_format_cannot_hold_is_refused_with_one_that_can(chat_run, classifier_run, t5_run, cli):
    for run, flags, said in [
        (t5_run, ["--to", "gguf"], "Use --to ctranslate2."),
        (classifier_run, ["--to", "ctranslate2"], "Use --to onnx."),
        (chat_run, ["--to", "onnx"], "Use --to gguf or --to ctranslate2."),
        (chat_run, ["--to", "gguf", "--quantize", "int8"], "--quantize takes q8_0 or q4_k_m."),
    ]:
        result = cli("export", run.path, *flags)
        assert result.code == 2 and said in result.err and not (run.path / "exports").exists()
    assert "has no export 'onnx'" in cli("generate", chat_run.path, "Hi", "--engine", "onnx").err


def test_model_has_the_keys_that_readers_of_the_older_layout_need(chat_run):
    config, tokenizer = (
        json.loads((chat_run.path / "model" / f"{n}config.json").read_text()) for n in ("", "tokenizer_")
    )
    assert (config["rope_theta"], config["torch_dtype"]) == (50_000, "float32")
    assert (tokenizer["chat_template"], tokenizer["tokenizer_class"]) == (tiny.CHAT_TEMPLATE, "PreTrainedTokenizerFast")
    scaling = {"rope_type": "linear", "factor": 2.0}
    model = tiny.model_for("llama", rope_parameters=scaling | {"rope_theta": 7.0})
    assert config_for_all(model.config.to_dict(), model)["rope_scaling"] == scaling
