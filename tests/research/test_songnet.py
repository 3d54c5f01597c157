import json
import math
import random

import pytest
import torch
import transformers as tf

import hfrecipes
from hfrecipes import UserError
from hfrecipes.constraints import CiProcessor
from hfrecipes.modeling.opening import open_model
from hfrecipes.objectives import RigidFormat
from hfrecipes.research.songnet import metrics as ci
from hfrecipes.research.songnet.metrics import integrity
from hfrecipes.research.songnet.model import streams
from hfrecipes.research.songnet.patterns import MARKS, Pattern, split_lines
from tests import tiny

SMALL = {"model": {"width": 32, "depth": 2, "heads": 2, "dropout": 0.0}, "disable_tqdm": True, "bf16": False}
POEMS = tiny.sample_rows("ci.jsonl")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("songnet") / "run"
    return hfrecipes.run("songnet", POEMS, eval_data=POEMS[:2], output=folder, max_steps=2, **SMALL)


@pytest.fixture
def model(run):
    return tf.AutoModelForCausalLM.from_pretrained(run.path / "model")


@pytest.fixture
def spec(run):
    return open_model(hfrecipes.Pretrained(str(run.path)))


def test_the_worked_example_of_the_metrics():
    references = [split_lines(text) for text in ("春风到，花枝俏。山水香，人欢笑。", "明月光，地上霜。")]
    outputs = [split_lines(text) for text in ("春雨早，花满天。山高水远，人未老！", "春花香，明月光。春花黄。")]
    assert ci.format_f1(outputs, references) | ci.rhyme_f1(outputs, references) | ci.distinct(outputs) == pytest.approx(
        {
            "format_macro_f1": 21 / 32,
            "format_micro_f1": 8 / 13,
            "rhyme_macro_f1": 5 / 6,
            "rhyme_micro_f1": 4 / 5,
            "macro_distinct_1": 115 / 136,
            "micro_distinct_1": 21 / 29,
            "macro_distinct_2": 21 / 22,
            "micro_distinct_2": 26 / 27,
        }
    )


def test_stopping_early_costs_recall():
    assert ci.format_f1([["春风到，"]], [["春风到，", "花枝俏。"]])["format_micro_f1"] == pytest.approx(2 / 3)


def test_the_three_streams_describe_the_token_being_predicted(spec):
    found = streams(spec.tokenizer, Pattern.of_poem(["春风到，", "花枝俏。", "山水香。"]))
    assert spec.tokenizer.decode(found["format_ids"]) == "<c1><c1><c2>，</s><c1><c1><c2>。</s><c1><c1><c1>。</s><eos>"
    assert found["segment_ids"] == [3, 3, 3, 3, 1, 4, 4, 4, 4, 1, 5, 5, 5, 5, 1, 2]
    assert found["countdown_ids"] == [6, 5, 4, 3, 1] * 3 + [2]


def test_training_reveals_a_fifth_of_the_characters_and_scoring_none(spec):
    objective = RigidFormat()

    def share(scoring):
        encoder = objective.build_task(spec)
        (example,) = encoder.encode(POEMS[0], scoring=scoring).examples
        drawn = [encoder.sampler([])(example, random.Random(seed)).features["format_ids"] for seed in range(1000)]
        changed = sum(a != b for ids in drawn for a, b in zip(ids, example.features["format_ids"], strict=True))
        return changed / 1000 / sum(len(line) - 1 for line in POEMS[0]["lines"])

    assert (share(False), share(True)) == (pytest.approx(0.2, abs=0.02), 0)


def test_a_poem_with_a_lost_character_is_dropped(spec):
    assert "lost character" in RigidFormat().encode({"lines": ["春□到，花枝俏。"]}, spec, scoring=False).dropped


def test_a_batch_has_the_loss_and_gradients_of_its_poems_alone(model, spec):
    objective = RigidFormat()
    examples = [objective.encode(poem, spec, scoring=True).examples[0] for poem in POEMS[:6]]
    ours = objective.build_loss(model).sums(objective.collate(examples, spec)).loss
    alone = sum(model(**objective.collate([each], spec)).loss * (len(each["labels"]) - 1) for each in examples)
    assert ours.item() == pytest.approx(alone.item(), rel=1e-5)
    weights = list(model.parameters())
    torch.testing.assert_close(
        torch.autograd.grad(ours, weights), torch.autograd.grad(alone, weights), rtol=1e-3, atol=1e-3
    )


def test_it_sees_the_form_ahead_but_not_the_text_ahead(model, spec):
    objective = RigidFormat()
    batch = objective.collate(objective.encode(POEMS[0], spec, scoring=True).examples, spec)

    def first_logits(name):
        changed = batch[name].clone()
        changed[0, -4] = 20
        return model(**batch | {name: changed}).logits[0, 0]

    assert torch.equal(first_logits("input_ids"), model(**batch).logits[0, 0])
    assert not torch.equal(first_logits("format_ids"), model(**batch).logits[0, 0])


@pytest.mark.parametrize("beams", [1, 3])
def test_cached_decoding_equals_uncached(beams, model, spec):
    inputs = CiProcessor(spec.tokenizer, ["___，__*。", "_____，_______，____*。"], ["如梦令", ""]).inputs()
    options = {"do_sample": False, "num_beams": beams, "max_new_tokens": 30, "min_new_tokens": 30}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    cached, plain = (model.generate(**inputs, **options, use_cache=flag) for flag in (True, False))
    torch.testing.assert_close(cached.logits, plain.logits, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "search", [{"do_sample": True}, {"num_beams": 2, "do_sample": False, "no_repeat_ngram_size": 1}]
)
def test_whatever_the_model_prefers_the_form_and_rhyme_hold(search, model, spec):
    torch.manual_seed(0)
    references = [split_lines("".join(poem["lines"])) for poem in POEMS[:20]]
    processor = CiProcessor(spec.tokenizer, [Pattern.of_poem(lines) for lines in references])
    options = {"logits_processor": [processor], "max_new_tokens": processor.max_new_tokens, "num_return_sequences": 2}
    ids = model.generate(**processor.inputs(), **options, **search)
    outputs = [split_lines(text) for text in spec.tokenizer.batch_decode(ids, skip_special_tokens=True)]
    references = [lines for lines in references for _ in range(2)]
    assert (
        ci.format_f1(outputs, references)["format_micro_f1"] == ci.rhyme_f1(outputs, references)["rhyme_micro_f1"] == 1
    )


def test_asking_for_five_characters_a_line_gives_five(run):
    for poem in run.generate(form="春眠不觉晓，处处闻啼鸟。夜来风雨声，花落知多少。", samples=5, seed=0):
        assert [len(line) - 1 for line in poem.output.split("\n")] == [5] * 4


def test_each_template_of_a_file_is_polished_with_its_characters_kept(run, cli, tmp_path):
    templates = ["_雨___，____到。", "春_，__花__。____。"]
    (tmp_path / "drafts.txt").write_text("".join(f"某<s1>卜算子<s2>{each}\n" for each in templates), encoding="utf-8")
    lines = cli("generate", run.path, "--template", "drafts.txt", "--json").out.splitlines()
    for template, line in zip(templates, lines, strict=True):
        for wanted, written in zip(template, json.loads(line)["output"].replace("\n", ""), strict=True):
            assert written not in MARKS if wanted == "_" else written == wanted


def test_a_tune_seen_in_training_names_its_form(run):
    (poem,) = run.generate(form="忆江南")
    assert [len(line) - 1 for line in poem.output.split("\n")] == [3, 5, 7, 7, 5]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"form": "忆江北"}, "a tune such as 忆江南"),
        ({"template": "龘__。"}, "vocabulary has no 龘"),
        ({"template": "___"}, "ends in one of"),
        ({"form": "忆江南", "template": "___。"}, "breaks its form"),
        ({"form": "忆江南", "max_new_tokens": 10}, "needs 38 tokens"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused_with_the_reason(options, reason, run):
    (poem,) = run.generate(**options)
    assert (poem.status, poem.output) == ("refused", "")
    assert reason in poem.note


def test_a_run_continues_from_a_songnet_and_from_nothing_else(run, tiny_model, tmp_path):
    new = [{"tune": "新调", "lines": ["春风到，", "花枝开。"]}]
    again = hfrecipes.run("songnet", new, eval_data=POEMS[:2], model=run.path, output=tmp_path / "again", max_steps=1)
    assert again.metrics["base"]["loss"] == pytest.approx(run.metrics["tuned"]["loss"])
    assert [each.status for each in again.generate(["新调", "忆江南"])] == ["ok", "ok"]
    with pytest.raises(UserError, match="trains songnet ones"):
        hfrecipes.run("songnet", model=tiny_model("gpt2"), output=tmp_path / "wrong")


def test_integrity_is_the_perplexity_of_the_marks_alone(spec, run, tiny_model):
    judge = tiny.model_for("gpt2", vocab_size=len(spec.tokenizer))
    ids = torch.tensor([spec.tokenizer("春风到，花枝好。")["input_ids"]])
    log_probs = judge(ids).logits[0].log_softmax(1)
    expected = math.exp(-(log_probs[3, ids[0, 4]] + log_probs[7, ids[0, 8]]).item() / 2)
    assert integrity(judge, spec.tokenizer, ["春风到，花枝好。"]) == pytest.approx(expected, rel=1e-4)
    assert run.evaluate(objective={"integrity_model": tiny_model("gpt2")})["integrity"] > 1
