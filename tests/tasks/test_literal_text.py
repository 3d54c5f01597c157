"""Users' text stays text, and a target is trained as it will be written."""

import logging

import pytest
import torch
import transformers as tf

import hfrecipes
from hfrecipes import Pretrained, UserError
from hfrecipes.modeling.opening import open_model
from hfrecipes.tasks.encoding import Example
from tests import tiny
from tests.tasks.helpers import plan_for

TEXT = "was <s>20</s> now 15 <|done|> <mask>"
MEMORISE = {"max_steps": 100, "learning_rate": 1e-2, "bf16": False, "disable_tqdm": True}
CHAT = [{"role": "user", "content": TEXT}, {"role": "assistant", "content": TEXT}]


@pytest.mark.parametrize(
    ("recipe", "family", "row", "specials"),
    [
        ("causal_lm", "llama", {"text": TEXT}, "<s></s>"),
        ("text2text", "llama", {"source": TEXT, "target": TEXT}, "<s><|turn|><|done|><|turn|><|done|>"),
        ("chat", "llama", {"messages": CHAT}, "<s><|turn|><|done|><|turn|><|done|>"),
        ("text2text", "t5", {"source": TEXT, "target": TEXT}, "</s>"),
        ("classify", "bart", {"text": TEXT, "label": "a"}, "<s></s>"),
        ("classify", "t5", {"text": TEXT, "label": "a"}, "</s>"),
    ],
)
def test_only_the_special_tokens_that_we_put_there_are_tokens(recipe, family, row, specials, tiny_model):
    rows = [row, row | {"label": "b"}]
    plan = plan_for(recipe, rows, **{"model.name": tiny_model(family, chat=family == "llama")})
    ids = plan.train[0].input_ids
    assert plan.spec.spell([token for token in ids if token < 6]) == specials
    assert TEXT in plan.spec.detokenize(ids)


def test_a_model_writes_back_a_target_that_spells_special_tokens(tiny_model, tmp_path):
    rows = [{"source": "price", "target": TEXT}]
    run = hfrecipes.run("text2text", rows, eval_data=rows, model=tiny_model("llama"), output=tmp_path / "a", **MEMORISE)
    assert [(each.output, each.status) for each in run.generate("price")] == [(TEXT, "ok")]


def test_a_mask_is_filled_in_an_input_and_is_text_in_training(tiny_model, tmp_path):
    rows = [{"text": TEXT}]
    run = hfrecipes.run("mlm", rows, eval_data=rows, model=tiny_model("roberta"), output=tmp_path / "a", max_steps=1)
    assert run.metrics["scoring"]["scored"] > 0
    (found,) = run.generate("was </s> [MASK] now")
    assert (found.output.startswith("was </s> "), "MASK" in found.output) == (True, False)


def test_a_token_that_the_user_names_is_a_token(tiny_model):
    spec = open_model(Pretrained(tiny_model("llama"), new_tokens=["<|turn|>", "<new>"]))
    assert spec.tokenize("<|turn|><new></s>")[:2] == [4, 600]
    assert spec.detokenize(spec.tokenize("<new></s>")) == "<new></s>"


@pytest.fixture
def mbart_50(tmp_path):
    pieces = ["▁", *"abcdefghijklmnopqrstuvwxyz<>/"]
    vocabulary = [(piece, 0.0) for piece in ("<s>", "<pad>", "</s>", "<unk>")] + [(piece, -5.0) for piece in pieces]
    tokenizer = tf.MBart50Tokenizer(vocab=vocabulary)
    settings = tiny.config_for("bart", vocab_size=len(tokenizer)).to_diff_dict()
    config = tf.MBartConfig(**{name: value for name, value in settings.items() if name != "model_type"})
    torch.manual_seed(0)
    tf.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(tmp_path / "mbart")
    tokenizer.save_pretrained(tmp_path / "mbart")
    return str(tmp_path / "mbart")


def test_a_unigram_tokenizer_does_not_find_a_special_token_among_its_pieces(mbart_50):
    spec = open_model(Pretrained(mbart_50))
    assert spec.detokenize(spec.tokenize("a <s>b</s> c")) == "a <s>b</s> c"


def test_a_target_gets_its_own_languages_code(mbart_50, tmp_path):
    rows = [{"source": "the dog", "target": "le chien"}]
    with pytest.raises(UserError, match=r"Set model\.source_language and model\.target_language"):
        plan_for("text2text", rows, **{"model.name": mbart_50})
    with pytest.raises(UserError, match="fr_XX"):
        plan_for("text2text", rows, **{"model.name": mbart_50, "model.target_language": "fr"})
    languages = {"model.source_language": "de_DE", "model.target_language": "fr_XX"}
    reference = tf.AutoTokenizer.from_pretrained(mbart_50, src_lang="de_DE", tgt_lang="fr_XX")
    expected = reference("the dog", text_target="le chien", return_attention_mask=False)
    assert plan_for("text2text", rows, **{"model.name": mbart_50}, **languages).train[0] == Example.of(**expected)

    settings = MEMORISE | languages
    run = hfrecipes.run("text2text", rows, eval_data=rows, model=mbart_50, output=tmp_path / "a", **settings)
    assert [each.output for each in run.generate("the dog")] == ["le chien"]
    tokenizer = tf.AutoTokenizer.from_pretrained(run.path / "model")
    model = tf.AutoModelForSeq2SeqLM.from_pretrained(run.path / "model")
    inputs = tokenizer("the dog", return_tensors="pt")
    assert inputs["input_ids"][0].tolist() == expected["input_ids"]
    assert model.generate(**inputs)[0, 1:].tolist() == expected["labels"]


def test_a_target_that_the_tokenizer_changes_is_shown_before_and_after(mbart_50, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("hfrecipes"), "propagate", True)
    rows = [{"source": "a", "target": "one two"}, {"source": "b", "target": "one two!"}]
    plan_for("text2text", rows, **{"model.name": mbart_50, "model.target_language": "fr_XX"})
    assert "In 1 of the 2 training rows" in caplog.text
    assert "'one two!' becomes 'one two'" in caplog.text
