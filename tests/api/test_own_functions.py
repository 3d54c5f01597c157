"""A user's own metrics, checker, loss and callbacks, the primary metric, and class weights."""

import json
import random
import statistics
import textwrap

import numpy as np
import pytest
import torch
import transformers as tf
from sklearn.metrics import f1_score, recall_score
from torch.nn import functional

import hfrecipes
from hfrecipes import Data, Metric, Pretrained, Recipe, UserError
from hfrecipes.api.comparison import compare_runs
from hfrecipes.metrics.stats import MetricStats
from hfrecipes.objectives import CausalLM, Classify, Embed, TextToText
from hfrecipes.recipe.catalog import bundled_names, execute, find_recipe, load_recipe
from hfrecipes.recipe.spec import Scratch
from hfrecipes.runs.folder import RunFolder
from hfrecipes.tasks.objective import objective_of
from tests import tiny
from tests.api.test_faults import weights
from tests.tasks.helpers import SCRATCH, batch_of, model_for, plan_for

WORDS = {"food": ["1", "2"], "pets": ["3", "4"], "rare": ["1", "3"]}
RECIPE = """
import numpy as np
from torch.nn import functional

from hfrecipes import Data, Metric, Pretrained, Recipe
from hfrecipes.objectives import Classify

def cost(output, row):
    return 0 if output == row["label"] else 5 if row["label"] == "rare" else 1

def is_short(output, row):
    return len(output + row["text"]) < 20

def focal(logits, labels):
    losses = functional.cross_entropy(logits, labels, reduction="none")
    return (1 - (-losses).exp()) ** 2 * losses

RECIPE = Recipe(
    model=Pretrained("none"),
    data=Data(columns={"text": str, "label": str}),
    objective=Classify(metrics=[Metric("cost", cost, greater_is_better=False)], checker=is_short, loss=focal),
    training={"learning_rate": 3e-3, "lr_scheduler_type": "constant", "eval_steps": 10, "bf16": False},
)
"""


def labelled(count, seed, shares=(5, 4, 1)):
    rng, others = (
        random.Random(seed),
        ["a", "the", "in", "on", "at", "of", "and", "to", "with", "his", "her", "from", "is", "it"],
    )
    labels = rng.choices(list(WORDS), shares, k=count)
    return [{"text": " ".join([*rng.sample(others, 4), rng.choice(WORDS[each])]), "label": each} for each in labels]


TRAIN, VALIDATION, TEST = labelled(150, 0), labelled(40, 1), labelled(60, 2)
LABELS = [row["label"] for row in TEST]


def outputs_of(run):
    return [each.output for each in run.generate([row["text"] for row in TEST])]


def logged(run):
    return [json.loads(line) for line in (run.path / "log.jsonl").read_text().splitlines()]


def test_one_file_with_a_metric_a_checker_and_a_loss_trains_picks_resumes_and_exports(tiny_model, tmp_path):
    (tmp_path / "own.py").write_text(RECIPE)
    given = {"eval_data": VALIDATION, "test_data": TEST, "model": tiny_model("bert"), "load_best_model_at_end": True}

    def train(name, steps, **more):
        return hfrecipes.run(tmp_path / "own.py", TRAIN, output=tmp_path / name, max_steps=steps, **given, **more)

    run = train("whole", 40)
    train("parts", 20)
    torch.testing.assert_close(weights(train("parts", 40, resume=True).path), weights(run.path), rtol=0, atol=0)

    run, costs = hfrecipes.load(run.path), {"rare": 5, "food": 1, "pets": 1}
    answers, metrics = run.generate([row["text"] for row in TEST]), run.metrics
    expected = np.mean([costs[true] * (each.output != true) for each, true in zip(answers, LABELS, strict=True)])
    assert metrics["tuned"]["cost"] == pytest.approx(expected)
    passes = [len(each.output + each.input) < 20 for each in answers]
    assert 0 < metrics["tuned"]["is_short"] == pytest.approx(np.mean(passes))
    assert [each.status for each in answers] == ["ok" if passed else "unsure" for passed in passes]
    verdict = metrics["verdict"]
    assert (verdict["metric"], verdict["result"]) == ("cost", "better")
    assert verdict["interval"][0] < verdict["difference"] < verdict["interval"][1] < 0
    assert {each["against"] for each in verdict["rivals"]} == {"baseline", "tfidf", "frozen", "zero_shot"}
    usual = statistics.mode(row["label"] for row in TRAIN)
    assert metrics["base"]["baseline_cost"] == pytest.approx(np.mean([costs[x] * (x != usual) for x in LABELS]))
    curve = {each["step"]: each["eval_cost"] for each in logged(run) if "eval_cost" in each and "export" not in each}
    assert metrics["train"]["best_step"] == min(curve, key=curve.get)
    for page in ("report.html", "model/README.md"):
        assert f"Cost is {expected:.3f}" in (run.path / page).read_text()
    export = run.export("onnx", quantize="fp32")
    assert (export.metric, export.metrics["cost"], export.lost_quality) == ("cost", pytest.approx(expected), False)


def length(output, row):
    return len(output), len(row["target"])


def median_excess(values):
    return np.median(values[:, 0] - values[:, 1])


def test_a_notebooks_metric_that_is_no_mean_gets_an_interval_and_compares_from_the_folders(tiny_model, tmp_path):
    class Counting(tf.TrainerCallback):
        steps = 0

        def on_step_end(self, *args, **kwargs):
            self.steps += 1

    objective = TextToText(
        metrics=[Metric("excess", length, aggregate=median_excess), "rouge_l"], generation={"max_new_tokens": 4}
    )
    recipe = Recipe(
        model=Pretrained(tiny_model("t5")), data=Data(columns={"source": str, "target": str}), objective=objective
    )
    rows, counting = [{"source": row["text"], "target": row["label"]} for row in TRAIN], Counting()
    run = hfrecipes.run(recipe, rows[20:], test_data=rows[:20], output=tmp_path, max_steps=2, callbacks=[counting])
    assert counting.steps == 2
    assert "from hfrecipes.objectives import TextToText" in (tmp_path / "recipe.py").read_text()
    scored = [json.loads(line) for line in (tmp_path / "held_out.jsonl").read_text().splitlines()]
    written = hfrecipes.load(tmp_path).generate([row["source"] for row in scored])
    excess = [len(each.output) - len(row["target"]) for each, row in zip(written, scored, strict=True)]
    assert run.metrics["tuned"]["excess"] == np.median(excess)
    assert run.metrics["verdict"]["metric"] == "excess"
    assert {"few_shot", "nearest"} <= {each["against"] for each in run.metrics["verdict"]["rivals"]}
    verdict = compare_runs(RunFolder(tmp_path), RunFolder(tmp_path))["verdict"]
    assert (verdict["metric"], verdict["interval"]) == ("excess", (0, 0))


def test_a_users_aggregate_is_resampled_as_a_built_in_mean_is():
    values, documents = np.random.default_rng(0).normal(size=90), [at // 3 for at in range(90)]
    own = MetricStats.of_own(Metric("own", print, aggregate=np.mean), values, documents)
    mean = MetricStats.of_means("accuracy", values, np.ones(90), documents)
    np.testing.assert_allclose([own.value, *own.resampled(0)], [mean.value, *mean.resampled(0)], atol=1e-12)


def test_the_primary_metric_is_macro_f1_or_a_labels_recall_and_weights_raise_that(tiny_model, tmp_path):
    given = {"test_data": TEST, "model": tiny_model("bert"), "max_steps": 40, "learning_rate": 3e-3, "bf16": False}
    given |= {"eval_strategy": "no", "load_best_model_at_end": False}
    plain = hfrecipes.run("classify", TRAIN, output=tmp_path / "a", objective={"primary_metric": "macro_f1"}, **given)
    objective = {"primary_metric": "recall:rare", "class_weights": {"rare": 50}}
    weighted = hfrecipes.run("classify", TRAIN, output=tmp_path / "b", objective=objective, **given)
    verdict = plain.metrics["verdict"]
    assert (verdict["metric"], len(verdict["interval"])) == ("macro_f1", 2)
    assert plain.metrics["tuned"]["macro_f1"] == pytest.approx(f1_score(LABELS, outputs_of(plain), average="macro"))
    before, after = (
        recall_score(LABELS, outputs_of(each), labels=["rare"], average=None)[0] for each in (plain, weighted)
    )
    assert before < after == weighted.metrics["tuned"]["recall:rare"]
    assert f"Recall of rare is {after:.1%}" in (weighted.path / "report.html").read_text()


def gradient(model, loss):
    return torch.autograd.grad(
        loss, [weight for weight in model.parameters() if weight.requires_grad], allow_unused=True
    )


def test_balanced_weights_are_those_of_torchs_weighted_cross_entropy(tiny_model):
    plan = plan_for("classify", TRAIN[:30], **{"model.name": tiny_model("bert"), "objective.class_weights": "balanced"})
    model, batch = model_for(plan).train(), batch_of(plan.train)
    loss = objective_of(plan.recipe).training_loss(model)
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    expected = functional.cross_entropy(logits, batch["labels"], weight=1 / batch["labels"].bincount())
    torch.testing.assert_close(loss.sums(batch).loss / loss.count(batch), expected)


def halved(logits, labels):
    if not labels.is_floating_point():
        return functional.cross_entropy(logits, labels, reduction="none") / 2
    if labels.ndim == 2:
        return functional.binary_cross_entropy_with_logits(logits, labels, reduction="none") / 2
    return (logits - labels) ** 2 / 2


@pytest.mark.parametrize(
    ("name", "family", "rows"),
    [
        ("causal_lm", "gemma2", tiny.sample_rows("notes.jsonl")[:3]),
        ("keywords2text", "t5", tiny.sample_rows("keywords.jsonl")[:4]),
        ("tag", "bert", tiny.sample_rows("diary.jsonl")[:6]),
        ("classify", "bert", tiny.sample_rows("reviews.jsonl")[:6]),
        ("classify", "bert", [row | {"label": at / 7} for at, row in enumerate(TRAIN[:6])]),
    ],
)
def test_half_of_the_usual_loss_gives_half_of_its_gradient(name, family, rows, tiny_model):
    plan = plan_for(name, rows, **{"model.name": tiny_model(family)})
    model, batch, objective = model_for(plan).train(), batch_of(plan.train), objective_of(plan.recipe)
    own = type(objective)(**vars(objective) | {"loss": halved})
    usual, found = (each.training_loss(model).sums(batch).loss for each in (objective, own))
    torch.testing.assert_close(gradient(model, 2 * found), gradient(model, usual), atol=1e-3, rtol=1e-3)


def test_a_function_that_raises_is_named_with_its_row(tiny_model, cli, tmp_path):
    (tmp_path / "own.py").write_text(RECIPE.replace('if output == row["label"]', 'if output == row["lable"]'))
    tiny.write_rows(tmp_path / "rows.jsonl", TRAIN)
    result = cli("run", "own.py", "--data", "rows.jsonl", "--model", tiny_model("bert"))
    assert result.code == 2
    assert "function cost failed on rows.jsonl, line " in result.err
    assert "KeyError: 'lable'" in result.err


def test_a_loss_that_is_already_reduced_is_refused(tiny_model):
    plan = plan_for("classify", TRAIN[:30], **{"model.name": tiny_model("bert")})
    loss = Classify(loss=functional.cross_entropy).training_loss(model_for(plan).train())
    with pytest.raises(UserError, match=r'cross_entropy must give a value for each label. Use reduction="none"'):
        loss.sums(batch_of(plan.train))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"objective.primary_metric": "recall:fish"}, "not one of this run's.*recall:food"),
        ({"objective.primary_metric": "mcc"}, "not one of this run's"),
        ({"objective.class_weights.fish": 2}, 'names "fish", and the labels are: food'),
        ({"objective.class_weights.food": -1}, "above 0"),
        ({"objective.loss": "focal"}, "names no function"),
        ({"objective.metrics": [length]}, "takes names"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(setting, message, tiny_model):
    with pytest.raises(UserError, match=message):
        plan_for("classify", TRAIN[:30], **{"model.name": tiny_model("bert")}, **setting)


def test_a_metric_needs_a_name_of_its_own_and_text_to_judge():
    for metric in (lambda output, row: 1, Metric("bleu", length), Metric("free_form", length)):
        with pytest.raises(UserError, match="a name of its own"):
            CausalLM(metrics=[metric])
    with pytest.raises(UserError, match="gives vectors"):
        Embed(metrics=[length])


def letters(output, row):
    return len(output)


@pytest.mark.parametrize("name", [name for name in bundled_names() if name != "embed"])
@pytest.mark.slow_except("causal_lm", "chat", "extract", "tag", "mlm", "songnet")
def test_every_recipe_is_scored_by_a_users_metric(name, tiny_model):
    from dataclasses import replace

    from benchmarks.gpu.check import FAMILIES
    from hfrecipes.evaluate.scores import score
    from hfrecipes.tasks.objective import open_task

    recipe = load_recipe(find_recipe(name)).recipe
    settings = SCRATCH if isinstance(recipe.model, Scratch) else {"model.name": tiny_model(FAMILIES.get(name, "llama"))}
    rows = sorted(tiny.sample_rows(recipe.data.sample)[::7], key=lambda row: len(str(row)))[:4]
    plan = plan_for(name, rows, **settings)
    changes = {"metrics": [letters]}
    if hasattr(recipe.objective, "generation") and name not in ("poetry", "songnet"):
        changes["generation"] = {"max_new_tokens": 12}
    recipe = replace(plan.recipe, objective=replace(plan.recipe.objective, **changes))
    found = score(model_for(plan).eval(), plan.scored.under(recipe, open_task(recipe, plan.spec)), "")
    assert found.metrics["letters"] == found.stats().value == np.mean([len(each) for each in found.outputs])


def test_a_recipe_that_a_release_wrote_out_with_its_own_module_paths_opens():
    stored = """
    from hfrecipes import Data
    from hfrecipes import Pretrained
    from hfrecipes import Recipe
    from hfrecipes.generate.keywords.guarantee import Keywords
    from hfrecipes.tasks.seq2seq.task import TextToText

    RECIPE = Recipe(model=Pretrained('t5'), data=Data(columns={'text': str}),
        objective=TextToText(constraint=Keywords()))
    """
    assert type(execute(textwrap.dedent(stored), "recipe.py").objective) is TextToText
