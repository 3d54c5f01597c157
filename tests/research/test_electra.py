import pytest
import torch
import transformers as tf
from sklearn import metrics

import hfrecipes
from hfrecipes import Pretrained, UserError
from hfrecipes.modeling.opening import open_model
from hfrecipes.objectives import ReplacedTokens
from hfrecipes.research.electra.task import NOISE_STEPS, ReplacedTokenLoss
from tests import tiny
from tests.tasks.helpers import SCRATCH, batch_of, model_for, one_step, plan_for

ROWS = tiny.sample_rows("guides.jsonl")[:6]
QUICK = {"max_steps": 8, "learning_rate": 3e-3, "disable_tqdm": True}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return hfrecipes.run("electra", ROWS, eval_data=ROWS, output=tmp_path_factory.mktemp("run"), **SCRATCH, **QUICK)


def test_loss_gradients_and_metrics_equal_a_reference_from_the_two_plain_models(tmp_path):
    plan = plan_for("electra", ROWS, **SCRATCH, **{"objective.temperature": 0, "model.vocabulary": "characters"})
    pair, batch = model_for(plan), batch_of(plan.scored)
    ids, mask, labels = batch["input_ids"], batch["attention_mask"], batch["labels"]
    filled = pair.generator(ids, attention_mask=mask, labels=labels)
    corrupted = torch.where(labels != -100, filled.logits.argmax(-1), ids)
    replaced = (labels != -100) & (corrupted != labels)
    real = mask.bool() & ~torch.isin(ids, torch.tensor([plan.spec.tokenizer.bos_token_id, plan.spec.end_id]))
    scores = pair.discriminator(corrupted, attention_mask=mask).logits[real]
    detection = torch.nn.functional.binary_cross_entropy_with_logits(scores, replaced[real].float())
    (filled.loss + 50 * detection).backward()
    expected = {name: weight.grad.clone() for name, weight in pair.named_parameters()}

    pair.zero_grad()
    scorer = plan.task.loss(pair)
    (scorer.sums(batch).loss / scorer.count(batch)).sum().backward()
    torch.testing.assert_close({name: w.grad for name, w in pair.named_parameters()}, expected, rtol=1e-3, atol=1e-4)
    truth, scores = replaced[real].numpy(), scores.detach().numpy()
    reference = {
        "loss": (filled.loss + 50 * detection).item(),
        "generator_loss": filled.loss.item(),
        "discriminator_accuracy": metrics.accuracy_score(truth, scores > 0),
        "discriminator_precision": metrics.precision_score(truth, scores > 0, zero_division=0),
        "discriminator_recall": metrics.recall_score(truth, scores > 0),
        "discriminator_auc": metrics.roc_auc_score(truth, scores),
    }
    found = one_step(plan, tmp_path)[1]
    assert {name: found[name] for name in reference} == pytest.approx(reference, rel=1e-3)


def test_sampling_follows_the_generators_distribution():
    shares = torch.tensor([0.5, 0.0, 0.3, 0.2])
    noise = torch.arange(1000) * (NOISE_STEPS // 1000)
    fills = ReplacedTokenLoss(None, (1, 50), 1.0)._sample(shares.log().expand(1000, 4), noise)
    torch.testing.assert_close(fills.bincount() / 1000, shares, atol=2e-3, rtol=0)


def test_both_parts_reload_plainly_and_still_share_their_embeddings(run):
    generator, report = tf.AutoModelForMaskedLM.from_pretrained(run.path / "generator", output_loading_info=True)
    discriminator, other = tf.AutoModelForPreTraining.from_pretrained(run.path / "model", output_loading_info=True)
    assert not report["missing_keys"] and not other["missing_keys"]
    assert torch.equal(generator.get_input_embeddings().weight, discriminator.get_input_embeddings().weight)
    assert tf.pipeline("fill-mask", run.path / "generator")("Wash the [MASK].")
    pair = ReplacedTokens().build_task(open_model(Pretrained(str(run.path)))).load(torch.float32)
    assert pair.generator.generator_lm_head.weight is pair.discriminator.get_input_embeddings().weight


@pytest.mark.parametrize("share", [None, False])
@pytest.mark.slow_except("None")
def test_a_run_continues_from_its_own_export(share, run, tmp_path):
    settings = QUICK | {"objective.share_embeddings": share, "load_best_model_at_end": True}
    again = hfrecipes.run("electra", ROWS, eval_data=ROWS, model=run.path, output=tmp_path / "again", **settings)
    assert again.metrics["base"] == pytest.approx(run.metrics["tuned"])
    assert again.metrics["tuned"]["loss"] < run.metrics["tuned"]["loss"]
    tables = [
        tf.AutoModel.from_pretrained(again.path / part).get_input_embeddings().weight for part in ("model", "generator")
    ]
    assert torch.equal(*tables) == (share is None)


def test_the_discriminator_fine_tunes_as_a_classifier_and_the_generator_as_a_masked_model(run, tmp_path):
    rows = [{**row, "text_pair": "the shop"} for row in tiny.sample_rows("tickets.jsonl")[:16]]
    for recipe, model, data in (("classify", run.path, rows), ("mlm", run.path / "generator", ROWS)):
        settings = QUICK | {"load_best_model_at_end": False}
        tuned = hfrecipes.run(recipe, data, eval_data=data, model=model, output=tmp_path / recipe, **settings)
        assert tuned.metrics["tuned"]["loss"] < tuned.metrics["base"]["loss"]
    with pytest.raises(UserError, match="or the recipe electra, classify or prune"):
        hfrecipes.run("causal_lm", ROWS, model=run.path, output=tmp_path / "no")


def test_a_new_discriminators_heads_look_at_neighbours():
    plan = plan_for("electra", ROWS)
    model = tf.AutoModel.from_pretrained(plan.spec.location, attn_implementation="eager")
    shares = model(torch.tensor([plan.train[0].input_ids]), output_attentions=True).attentions[0][0]
    assert shares[:, 20].argmax(1).tolist() == [19, 21, 18, 22]
