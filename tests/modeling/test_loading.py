"""What a run may start from, and what it is refused."""

import dataclasses
import json
import shutil
from pathlib import Path

import peft
import pytest
import sentencepiece
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import hfrecipes
from hfrecipes import Pretrained, UserError
from hfrecipes.modeling.loading import load_model
from hfrecipes.modeling.opening import open_model
from tests import tiny

NOTES = tiny.sample_rows("notes.jsonl")[:12]
TICKETS = tiny.sample_rows("tickets.jsonl")[:60]
QUICK = {"max_steps": 2, "learning_rate": 1e-2, "bf16": False, "disable_tqdm": True}


def copy_of(folder, tmp_path, **config):
    folder = Path(shutil.copytree(folder, tmp_path / "copy"))
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


def test_a_checkpoint_of_format_1_with_converted_names_resumes_whole(cli, tmp_path):
    """GPT-NeoX stores its head as `embed_out`. The release that wrote this run also wrote it unbroken."""
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format_1_stopped", tmp_path, dirs_exist_ok=True)
    assert "Resuming from step 4." in cli("run", "run/recipe.py", "--output", "run", "--resume").err
    found, unbroken = load_file("run/model/model.safetensors"), load_file("unbroken.safetensors")
    # A key's bias has no gradient but rounding, which Adam scales up.
    weights = [name for name in unbroken if not name.endswith("query_key_value.bias")]
    assert "embed_out.weight" in weights
    for name in weights:
        torch.testing.assert_close(found[name], unbroken[name], rtol=0, atol=1e-3)


def test_replay_refuses_a_checkpoint_that_lacks_a_weight(cli, tiny_model):
    cli("run", "causal_lm", "--model", tiny_model("llama"), "max_steps=1", "data.limit=8", "--output", "run")
    checkpoint = Path("run/checkpoints/checkpoint-1")
    weights = load_file(checkpoint / "model.safetensors")
    weights["model.other.weight"] = weights.pop("model.norm.weight").clone()
    save_file({name: weight.clone() for name, weight in weights.items()}, checkpoint / "model.safetensors")
    (checkpoint / "manifest.json").write_text('{"files": {}}')
    said = cli("replay", "run").err
    assert "lacks 1 of the model's weights, such as model.norm.weight" in said
    assert "no place for, such as model.other.weight" in said


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, r"is quantized \(gptq\).*unquantized model"),
        ({"num_hidden_layers": 3}, "lacks 9 of its weights, such as model.layers.2"),
        ({"intermediate_size": 48}, "6 weights of the wrong size"),
    ],
)
def test_a_base_that_cannot_be_loaded_whole_is_refused_before_the_run_exists(config, said, tiny_model, tmp_path):
    with pytest.raises(UserError, match=said):
        hfrecipes.run("causal_lm", NOTES, model=copy_of(tiny_model("llama"), tmp_path, **config), output=tmp_path / "a")
    assert not (tmp_path / "a").exists()


def test_weights_that_the_config_leaves_unused_are_named(cli, tiny_model, tmp_path):
    folder = copy_of(tiny_model("llama"), tmp_path, num_hidden_layers=1)
    assert "9 weights that its config has no place for" in cli("eval", "causal_lm", "--model", folder).err


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.parametrize(("recipe", "family", "rows"), [("causal_lm", "llama", NOTES), ("classify", "bert", TICKETS)])
@pytest.mark.slow_except("rows0-True-False", "rows1-False-True")
def test_a_run_continues_from_an_adapter(recipe, family, rows, moved, lora, tiny_model, tmp_path):
    first = hfrecipes.run(recipe, rows, model=tiny_model(family), output=tmp_path / "a", lora=True, **QUICK)
    adapter = shutil.copytree(first.path / "adapter", tmp_path / "moved") if moved else first.path / "adapter"
    second = hfrecipes.run(recipe, rows, model=adapter, output=tmp_path / "b", lora=lora, **QUICK)
    assert second.metrics["base"]["loss"] == pytest.approx(first.evaluate()["loss"], rel=1e-5)
    # A classifier's own score is cross-fitted between its frozen and its tuned model.
    within = 1e-5 if recipe == "causal_lm" else 0.1
    assert second.metrics["base"]["loss"] == pytest.approx(first.metrics["tuned"]["loss"], rel=within)
    assert second.metrics["tuned"]["loss"] != second.metrics["base"]["loss"]


def test_a_classifiers_adapter_loads_in_peft_with_its_labels(tiny_model, tmp_path):
    run = hfrecipes.run("classify", TICKETS, model=tiny_model("bert"), output=tmp_path / "a", lora=True, **QUICK)
    config = tf.AutoConfig.from_pretrained(run.path / "adapter" / "classifier_config.json")
    base = tf.AutoModelForSequenceClassification.from_pretrained(tiny_model("bert"), config=config)
    adapted = peft.PeftModel.from_pretrained(base, run.path / "adapter")
    merged = tf.AutoModelForSequenceClassification.from_pretrained(run.path / "model")
    assert set(adapted.config.id2label.values()) == {row["label"] for row in TICKETS}
    ids = torch.arange(10, 20)[None]
    torch.testing.assert_close(adapted(input_ids=ids).logits, merged(ids).logits, rtol=0, atol=1e-4)


def test_a_classifier_keeps_its_head_on_some_of_its_labels(tiny_model, tmp_path):
    first = hfrecipes.run("classify", TICKETS, model=tiny_model("bert"), output=tmp_path / "a", **QUICK)
    some = [row for row in TICKETS if row["label"] in sorted({row["label"] for row in TICKETS})[1:3]]
    second = hfrecipes.run("classify", some, eval_data=some, model=first.path, output=tmp_path / "b", **QUICK)
    assert second.metrics["base"]["loss"] == pytest.approx(first.evaluate(some)["loss"])
    labels = [tf.AutoConfig.from_pretrained(run.path / "model").id2label for run in (first, second)]
    assert labels[0] == labels[1]


def test_a_models_own_code_runs_only_where_it_is_allowed(tiny_model, tmp_path):
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    folder = copy_of(tiny_model("llama"), tmp_path, model_type="own", auto_map=auto_map)
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnForCausalLM(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    with pytest.raises(UserError, match="trust-remote-code"):
        hfrecipes.run("causal_lm", NOTES, model=folder, output=tmp_path / "a", **QUICK)
    run = hfrecipes.run("causal_lm", NOTES, model=folder, output=tmp_path / "a", trust_remote_code=True, **QUICK)
    options = {"seed": 0, "max_new_tokens": 4}
    assert run.generate("The", **options) == hfrecipes.load(run.path, trust_remote_code=True).generate("The", **options)
    assert run.evaluate()["loss"] == pytest.approx(run.metrics["tuned"]["loss"])
    with pytest.raises(UserError, match="trust-remote-code"):
        hfrecipes.load(run.path).generate("The")


@pytest.mark.parametrize(("family", "file"), [("deberta-v2", "spm.model"), ("mt5", "spiece.model")])
def test_a_tokenizer_that_is_only_a_sentencepiece_model_loads(family, file, tmp_path):
    texts = [row["text"] for row in tiny.sample_rows("keywords.jsonl")[:200]]
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    if family == "deberta-v2":
        ids = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3}
        ids |= {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"}
    with (tmp_path / file).open("wb") as model:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts), model_writer=model, vocab_size=300, minloglevel=2, **ids
        )
    tf.AutoConfig.for_model(family).save_pretrained(tmp_path)
    reference = sentencepiece.SentencePieceProcessor(str(tmp_path / file))
    assert open_model(Pretrained(str(tmp_path))).tokenize(texts[0]) == reference.encode(texts[0])


@pytest.mark.parametrize(("family", "positions"), [("bert", 512), ("roberta", 510), ("t5", None)])
def test_the_window_allows_for_where_positions_start(family, positions, tiny_model):
    assert open_model(Pretrained(tiny_model(family))).positions == positions


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta"])
def test_a_new_head_is_the_same_in_half_precision(family, tiny_model):
    spec = dataclasses.replace(open_model(Pretrained(str(tiny_model(family)))), new_head=True)
    kind = tf.AutoModelForSequenceClassification
    exact, half = (load_model(kind, spec, dtype) for dtype in (torch.float32, torch.float16))
    torch.testing.assert_close(half.state_dict(), exact.half().state_dict(), rtol=0, atol=0)
