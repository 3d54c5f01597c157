import pytest
import torch
import transformers as tf
from torch.nn import functional

import hfrecipes
from hfrecipes.research.sentences.loss import candidates, unflatten
from hfrecipes.research.sentences.task import split_sentences
from tests import tiny
from tests.tasks.helpers import batch_of, model_for, one_step, plan_for

ROWS = tiny.sample_rows("guides.jsonl")[:10]


def plain_vectors(folder, sentences):
    model, tokenizer = tf.AutoModel.from_pretrained(folder), tf.AutoTokenizer.from_pretrained(folder)
    states = [model(**tokenizer(each, return_tensors="pt")).last_hidden_state[0].mean(0) for each in sentences]
    return functional.normalize(torch.stack(states), dim=1).detach()


def test_english_and_chinese_split_into_sentences():
    text = ' = Title = \n \n Dr. Lee paid 0 @.@ 7 for\nit . "Why?" she asked.\n\n## More\n春天来了。他说：“好啊！”走吧'
    expected = ["Dr. Lee paid 0 @.@ 7 for it .", '"Why?" she asked.', "春天来了。", "他说：“好啊！”", "走吧"]
    assert split_sentences(text) == expected


def test_there_are_always_five_different_candidates():
    assert candidates(8, 20) == [8, 7, 9, 3, 13]
    assert candidates(1, 20) == [1, 0, 2, 6, 5]
    assert all(len(set(candidates(true, count))) == 5 for count in range(5, 21) for true in range(1, count - 1))


@pytest.mark.parametrize(("recipe", "first", "spare"), [("coherence", 1, 1), ("next_sentence", 4, 0)])
def test_passages_predict_each_sentence_once(recipe, first, spare, tiny_model):
    texts = [" ".join(f"Part {doc} has step {at}." for at in range(size)) for doc, size in enumerate([5, 20, 21, 47])]
    plan = plan_for(recipe, [{"text": text} for text in texts], **{"model.name": tiny_model("bert")})
    batch = batch_of(plan.scored)
    passages = unflatten(batch["input_ids"], batch["lengths"])
    found = [
        passage[at]
        for passage, labels in zip(passages, batch["labels"].tolist(), strict=True)
        for at in labels
        if at >= 0
    ]
    wanted = [each for text in texts for each in split_sentences(text)[first : -spare or None]]
    assert found == [tuple(plan.spec.tokenizer(each)["input_ids"]) for each in wanted]
    assert max(map(len, passages)) == 20


def test_the_coherence_baseline_is_the_cosine_to_the_mean_of_the_context(tiny_model, tmp_path):
    hard, order = [], []
    for row in ROWS:
        vectors = plain_vectors(tiny_model("bert"), split_sentences(row["text"]))
        for at in range(1, len(vectors) - 1):
            before, true, after = vectors[at - 1 : at + 2] @ vectors[:at].mean(0)
            hard.append(bool(true > before and true > after))
            order.append(bool(true > after))
    found = one_step(plan_for("coherence", ROWS, **{"model.name": tiny_model("bert")}), tmp_path)[1]
    assert found["baseline_hard_accuracy"] == pytest.approx(sum(hard) / len(hard))
    assert found["baseline_order_accuracy"] == pytest.approx(sum(order) / len(order))
    assert (found["chance_hard_accuracy"], found["chance_order_accuracy"]) == pytest.approx((1 / 3, 1 / 2))


def test_the_next_sentence_is_ranked_among_100_from_outside_its_passage(tiny_model, tmp_path):
    plan = plan_for("next_sentence", ROWS, **{"model.name": tiny_model("bert")})
    model, ranks = model_for(plan), []
    for at in range(len(plan.scored)):
        batch = batch_of(plan.scored, [at])
        (own,), (others,) = (
            unflatten(batch["input_ids"], batch["lengths"]),
            unflatten(batch["negative_ids"], batch["negative_lengths"]),
        )
        assert len(set(others) - set(own)) == 99
        vectors = torch.cat([model.embed(torch.tensor([each])) for each in own + others])
        for true in range(4, len(own)):
            products = vectors @ model.predictor(vectors[None, true - 4 : true])[0, -1]
            ranks.append(1 + int((products[len(own) :] >= products[true]).sum()))
    found = one_step(plan, tmp_path)[1]
    assert found["mrr"] == pytest.approx(sum(1 / rank for rank in ranks) / len(ranks), rel=1e-3)
    assert found["recall_at_10"] == pytest.approx(sum(rank <= 10 for rank in ranks) / len(ranks))
    assert found["chance_accuracy"] == pytest.approx(0.01)


@pytest.mark.parametrize("recipe", ["coherence", "next_sentence"])
def test_a_prediction_never_sees_a_later_sentence(recipe, tiny_model):
    predictor = model_for(plan_for(recipe, ROWS, **{"model.name": tiny_model("bert")})).predictor
    vectors = torch.randn(1, 9, 32)
    with torch.no_grad():
        torch.testing.assert_close(predictor(vectors)[:, :5], predictor(vectors[:, :5]))


def test_a_frozen_encoder_sees_each_sentence_once(tiny_model):
    plan = plan_for("next_sentence", ROWS, **{"model.name": tiny_model("bert")})
    model, seen = model_for(plan).train(), []
    model.encoder.embeddings.LayerNorm.bias.data += 0.5  # An encoder that no other test has used.
    scorer, embed = plan.task.loss(model), model.embed
    model.embed = lambda ids, mask: seen.append(len(ids)) or embed(ids, mask)
    for plan.train.epoch in range(3):
        scorer.sums(batch_of(plan.train))
    assert sum(seen) == 120


def test_a_tuned_model_scores_a_shuffled_passage_below_its_original(tiny_model, tmp_path):
    settings = {
        "max_steps": 80,
        "learning_rate": 5e-3,
        "disable_tqdm": True,
        "eval_steps": 40,
        "objective.scale": 20,
        "objective.dropout": 0,
    }
    run = hfrecipes.run(
        "coherence", ROWS, eval_data=ROWS, model=tiny_model("bert"), output=tmp_path / "run", **settings
    )
    sentences = split_sentences(ROWS[0]["text"])
    original, shuffled = run.generate([" ".join(sentences), " ".join(sentences[::-2] + sentences[::2])])
    assert float(shuffled.output) < float(original.output)
    assert ("weakest transition" in shuffled.note, shuffled.status) == (True, "ok")
    assert run.generate("It rains. " + "We stay " * 600)[0].status == "unsure"
    rivals = {(each["metric"], each["against"]): each["result"] for each in run.metrics["verdict"]["rivals"]}
    assert rivals["hard_accuracy", "chance"] == rivals["order_accuracy", "baseline"] == "better"
