import json

import pytest
import torch
import transformers as tf

import hfrecipes
from hfrecipes import Scratch, UserError
from hfrecipes.modeling.scratch import build_scratch, build_tokenizer
from tests import tiny

CORPUS = ["The cat's hat, the cat's mat.\n  The end", "春风到，春雨到。 rare"]
SMALL = {"model": {"width": 32, "depth": 1, "heads": 2}, "disable_tqdm": True}


@pytest.mark.parametrize("kind", ["characters", "words", "bpe"])
def test_a_tokenizer_gives_its_corpus_back_after_a_reload(kind, tmp_path):
    build_tokenizer(Scratch(vocabulary=kind), lambda: CORPUS).save_pretrained(tmp_path)
    tokenizer = tf.AutoTokenizer.from_pretrained(tmp_path)
    for text in CORPUS:
        assert tokenizer.decode(tokenizer(text)["input_ids"]) == "<bos>" + text


def test_words_below_the_minimum_count_are_unknown():
    tokenizer = build_tokenizer(Scratch(vocabulary="words", min_count=2), lambda: CORPUS)
    assert tokenizer.decode(tokenizer(" cat's rare春风")["input_ids"]) == "<bos> cat's<unk>春<unk>"


def test_the_logged_rate_is_noams_and_smoothing_changes_only_the_loss(tmp_path):
    settings = {"max_steps": 12, "warmup_steps": 4, "logging_steps": 1, "noam_factor": 0.1}
    run = hfrecipes.run("pretrain_gpt", output=tmp_path / "run", **settings, **SMALL)
    log = [json.loads(line) for line in (run.path / "log.jsonl").read_text().splitlines()]
    log = [entry for entry in log if "loss" in entry]
    expected = [0.1 * 32**-0.5 * min(step**-0.5, step * 4**-1.5) for step in range(1, 13)]
    assert [entry["learning_rate"] for entry in log] == pytest.approx(expected)
    assert [entry["examples"] for entry in log] == list(range(8, 97, 8))
    assert {"loss", "nll", "perplexity", "accuracy"} <= log[0].keys()
    smoothed, plain = run.metrics["tuned"], run.evaluate(label_smoothing_factor=0)
    assert smoothed["loss"] > plain["loss"] == pytest.approx(smoothed["nll"])
    assert smoothed["perplexity"] == pytest.approx(plain["perplexity"])


def test_its_output_is_a_model_for_another_recipe(tmp_path):
    first = hfrecipes.run("pretrain_gpt", output=tmp_path / "first", max_steps=1, **SMALL)
    rows = tiny.sample_rows("stories.jsonl")[:4]
    second = hfrecipes.run("causal_lm", rows, eval_data=rows, model=first.path, output=tmp_path / "second", max_steps=1)
    assert second.metrics["base"]["perplexity"] == pytest.approx(first.evaluate(rows)["perplexity"])


def test_lora_on_random_weights_is_refused(tmp_path):
    with pytest.raises(UserError, match="random weights"):
        hfrecipes.run("pretrain_gpt", output=tmp_path / "run", lora=True, **SMALL)


def test_songnet_starts_with_rhymes_close_together():
    spec = build_scratch(Scratch("songnet", depth=1, vocabulary="characters"), lambda: ["光霜月"], (), seed=0)
    weight = tf.AutoModelForCausalLM.from_pretrained(spec.location).get_input_embeddings().weight
    guang, shuang, yue = weight[spec.tokenize("光霜月")]
    assert torch.cosine_similarity(guang, shuang, 0) > 0.6 > 0.3 > torch.cosine_similarity(guang, yue, 0)
