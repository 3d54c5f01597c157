"""Embeddings, against sentence-transformers and scikit-learn."""

import json
import math

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from sklearn.metrics import ndcg_score

import hfrecipes
from hfrecipes import UserError
from hfrecipes.evaluate import scores
from hfrecipes.modeling import memory
from hfrecipes.modeling.embedding import Embedding
from hfrecipes.tasks.embed.metrics import bm25_scores, ranking_metrics, ranks_of
from tests import tiny
from tests.serve.test_serve import serving
from tests.tasks.helpers import batch_of, model_for, one_step, plan_for

HELP = tiny.sample_rows("help.jsonl")
ROWS = [row | {"negatives": [HELP[-1 - 3 * at]["passage"]]} for at, row in enumerate(HELP[:24:3])]


def saved_by_sentence_transformers(folder, model, modes, **pooling):
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    modules = [Transformer(model, max_seq_length=256), Pooling(32, modes, **pooling)]
    SentenceTransformer(modules=modules, prompts={"query": "ask: ", "document": "the dog said: "}).save(str(folder))
    return str(folder)


@pytest.mark.parametrize(
    ("family", "modes", "include_prompt"),
    [
        ("bert", "mean", False),
        ("roberta", ("cls", "max", "mean_sqrt_len_tokens", "weightedmean"), True),
        ("qwen2", "lasttoken", True),
    ],
)
def test_vectors_loss_and_gradients_equal_sentence_transformers(family, modes, include_prompt, tiny_model, tmp_path):
    base = saved_by_sentence_transformers(tmp_path / "base", tiny_model(family), modes, include_prompt=include_prompt)
    plan, theirs = plan_for("embed", ROWS, **{"model.name": base}), SentenceTransformer(base).eval()
    model = plan.task.load(torch.float32)
    loss = plan.task.loss(model).sums(batch_of(plan.train)).loss / len(ROWS)
    columns = [("query", [row["query"] for row in ROWS]), ("document", [row["passage"] for row in ROWS])]
    columns.append(("document", [row["negatives"][0] for row in ROWS]))
    features = [theirs.preprocess(texts, prompt=theirs.prompts[side]) for side, texts in columns]
    expected = MultipleNegativesRankingLoss(theirs)(features, None)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    (loss + expected).backward()
    own, other = (each.get_input_embeddings().weight.grad for each in (model, theirs[0].auto_model))
    torch.testing.assert_close(own, other, atol=1e-4, rtol=1e-3)

    settings = {"max_steps": 2, "learning_rate": 1e-2, "disable_tqdm": True}
    run = hfrecipes.run("embed", ROWS, eval_data=ROWS, model=base, output=tmp_path / "run", **settings)
    tuned, texts = SentenceTransformer(str(run.path / "model")), [ROWS[0]["query"], ROWS[1]["passage"]]
    with serving(run) as served:
        asked = served.client.embeddings.create(model="any", input=texts)
        shown = served.client.embeddings.create(
            model="any", input=texts, encoding_format="float", extra_body={"input_type": "passage"}
        )
    for found, wanted in ((asked, tuned.encode_query(texts)), (shown, tuned.encode_document(texts))):
        np.testing.assert_allclose([each.embedding for each in found.data], wanted, atol=1e-4)
    assert not np.allclose(tuned.encode_query(texts), theirs.encode_query(texts), atol=1e-3)


def test_a_step_is_the_same_however_its_batch_is_divided(tiny_model, tmp_path, monkeypatch):
    rows = [*HELP[:5], *ROWS[2:5]]
    plan = plan_for("embed", rows, **{"model.name": tiny_model("bert")})
    whole, _ = one_step(plan, tmp_path, per_device_train_batch_size=8)
    monkeypatch.setattr(memory, "CPU_TOKEN_BUDGET", 256)
    for size in (8, 2):
        parts, _ = one_step(plan, tmp_path, per_device_train_batch_size=size, gradient_accumulation_steps=8 // size)
        torch.testing.assert_close(parts, whole, atol=1e-5, rtol=1e-4)
    assert not torch.allclose(*(each["embeddings.LayerNorm.weight"] for each in (whole, model_for(plan).state_dict())))


def test_long_passages_are_scored_among_as_many_negatives_as_short_ones(tiny_model, monkeypatch):
    plan = plan_for("embed", ROWS, **{"model.name": tiny_model("bert")})
    model = plan.task.load(torch.float32).eval()
    whole = plan.task.loss(model).sums(batch_of(plan.train)).loss.item() / len(ROWS)
    monkeypatch.setattr(scores, "_TOKENS_A_BATCH", 2 * plan.train.stats.longest)
    assert scores.measure(model, plan.train, "").metrics["loss"] == pytest.approx(whole, rel=1e-5)


def test_a_repeated_passage_and_another_answer_to_the_query_are_no_negatives(tiny_model):
    pairs = [("the dog", "a ball"), ("the cat", "a ball"), ("the dog", "a bone")]
    plan = plan_for(
        "embed", [{"query": one, "passage": other} for one, other in pairs], **{"model.name": tiny_model("bert")}
    )
    model = plan.task.load(torch.float32)
    losses = plan.task.loss(model).sums(batch_of(plan.train)).examples["loss"]
    tokens = plan.spec.tokenizer(["the cat", "a ball", "a bone"], padding=True, return_tensors="pt")
    cat, ball, bone = Embedding().pool(model(**tokens).last_hidden_state, tokens["attention_mask"]).detach()
    assert losses.tolist() == pytest.approx([0, math.log(1 + math.exp(20 * cat @ (bone - ball))), 0], abs=1e-4)


def test_a_passage_stays_on_one_side(tiny_model, tmp_path):
    run = hfrecipes.run("embed", model=tiny_model("bert"), output=tmp_path / "run", max_steps=1, disable_tqdm=True)
    held_out = [json.loads(line)["passage"] for line in next(run.path.glob("held*")).read_text().splitlines()]
    assert len(held_out) == sum(row["passage"] in held_out for row in HELP) == 36
    assert [each["against"] for each in run.metrics["verdict"]["rivals"]] == ["bm25"]


def test_a_module_that_would_be_lost_is_refused(tmp_path):
    tiny.save_model("bert", tmp_path)
    (tmp_path / "modules.json").write_text('[{"type": "sentence_transformers.models.Dense", "path": "2_Dense"}]')
    with pytest.raises(UserError, match="Dense module"):
        plan_for("embed", ROWS, **{"model.name": str(tmp_path)})


@pytest.mark.parametrize("seed", range(10))
def test_ndcg_is_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    scores, right = rng.random(25), set(rng.choice(25, rng.integers(1, 13)).tolist())
    expected = ndcg_score([[at in right for at in range(25)]], [scores], k=10)
    assert ranking_metrics(ranks_of(scores, right))["ndcg_at_10"] == pytest.approx(expected)
    assert ranks_of(np.zeros(25), {0}) == [13]


def test_bm25_is_the_formula():
    passages = [each.split() for each in ("a b b c", "b", "c d e f g")]

    def weight(word, own):
        having, count = sum(word in each for each in passages), own.count(word)
        return (
            math.log(1 + (3 - having + 0.5) / (having + 0.5))
            * count
            / (count + 1.2 * (0.25 + 0.75 * len(own) / (10 / 3)))
        )

    (found,) = bm25_scores(["B, d z"], list(map(" ".join, passages)))
    assert found == pytest.approx([weight("b", own) + weight("d", own) for own in passages])


@pytest.mark.parametrize(
    ("widest", "settings", "rate"),
    [(32, {}, 1e-4), (31, {}, 3e-5), (31, {"learning_rate": 2e-4}, 2e-4), (31, {"lora.r": 2}, 5e-4)],
)
def test_a_wide_model_takes_a_lower_rate(widest, settings, rate, tiny_model, monkeypatch):
    monkeypatch.setattr("hfrecipes.tasks.embed.task._BASE_WIDTH", widest)
    plan = plan_for("embed", HELP, **{"model.name": tiny_model("bert")} | settings)
    assert plan.training["learning_rate"] == rate
