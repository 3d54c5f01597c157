"""The verdict on what a model writes, its baselines, forgetting, `data.mix` and advice."""

import json
import random
import re
import shlex
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import sacrebleu
import torch
import transformers as tf

import hfrecipes
from hfrecipes import UserError
from hfrecipes.api.comparison import compare_runs
from hfrecipes.api.request import open_recipe
from hfrecipes.data.plain import PASSAGE_BYTES
from hfrecipes.evaluate import advice, forgetting
from hfrecipes.evaluate.baselines import nearest_shots
from hfrecipes.evaluate.forgetting import gives_answer
from hfrecipes.evaluate.scores import NO_SCORE
from hfrecipes.modeling.opening import open_model
from hfrecipes.modeling.prompts import Prompter, Shot
from hfrecipes.objectives import TextToText
from hfrecipes.recipe.spec import Pretrained
from hfrecipes.report.summary import change_table, findings, headline, run_table
from hfrecipes.runs.folder import RunFolder
from hfrecipes.tasks.base import load_for_use
from hfrecipes.tasks.objective import open_task
from tests import tiny

QUICK = {"disable_tqdm": True, "bf16": False, "warmup_steps": 0}
ANSWERS = {
    "dog": "the dog runs in the park",
    "boat": "a boat drifts down the river",
    "rain": "rain falls on the old roof",
    "cook": "the cook stirs a pot of soup",
}


def pairs(count, seed):
    rng = random.Random(seed)
    words = [rng.choice(list(ANSWERS)) for _ in range(count)]
    return [{"source": f"{rng.randrange(10**5)} {word}", "target": ANSWERS[word]} for word in words]


def chats(exchanges):
    return [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in exchanges]


def kinds(run):
    return [each["kind"] for each in run.metrics["advice"]]


TRAIN, TEST = pairs(96, 0), pairs(32, 1)


@pytest.fixture(scope="module")
def write(tiny_model, tmp_path_factory):
    def run(data=TRAIN, **settings):
        given = {"learning_rate": 1e-2, "num_train_epochs": 12, "eval_data": TEST, **QUICK} | settings
        output = tmp_path_factory.mktemp("writer") / "run"
        return hfrecipes.run("text2text", data, model=tiny_model("gpt2"), output=output, **given)

    return run


@pytest.fixture(scope="module")
def healthy(write):
    """Some of its held-out rows have answers that cannot be learned, as real rows do."""
    return write(eval_data=[*TEST, *({"source": word, "target": "the dog falls in the soup"} for word in ANSWERS)],
                 load_best_model_at_end=True)  # fmt: skip


@pytest.fixture(scope="module")
def undertrained(write):
    return write(learning_rate=3e-3, num_train_epochs=2, lr_scheduler_type="constant")


def test_the_verdict_is_on_bleu_as_sacrebleu_gives_it(undertrained):
    metrics, outputs = undertrained.metrics, [each.output for each in undertrained.generate(TEST)]
    expected = sacrebleu.corpus_bleu(outputs, [[row["target"] for row in TEST]], lowercase=True).score
    verdict = metrics["verdict"]
    assert (verdict["metric"], verdict["evidence"]["metric"]) == ("bleu", "perplexity")
    assert verdict["difference"] == pytest.approx(expected - metrics["base"]["bleu"])
    assert verdict["evidence"]["difference"] == pytest.approx(
        metrics["tuned"]["perplexity"] - metrics["base"]["perplexity"]
    )


def test_texts_too_short_for_bleu_get_another_metric(write):
    short = [row | {"target": row["target"].split()[1]} for row in TRAIN]
    assert write(short, eval_data=short[:12], max_steps=1).metrics["verdict"]["metric"] == "set_f1"


def test_a_run_that_loses_to_the_nearest_row_says_so_first(undertrained):
    assert undertrained.metrics["base"]["nearest_exact_match"] > 0.9
    warning, _, best, verdict = headline(undertrained.metrics)
    assert (warning, verdict[:16]) == ("Do not ship it as it is.", "It loses to that") and "nearest training" in best
    assert best in (undertrained.path / "model" / "README.md").read_text()


def test_a_healthy_run_gets_no_advice_and_its_metric_picks_the_checkpoint(healthy):
    assert (healthy.metrics["verdict"]["result"], kinds(healthy)) == ("better", [])
    log = RunFolder(healthy.path).read_lines("log.jsonl")
    curve = {each["step"]: each["eval_bleu"] for each in log if "eval_bleu" in each and "export" not in each}
    assert len(curve) == 12
    assert healthy.metrics["train"]["best_step"] == max(curve, key=curve.get)
    assert healthy.metrics["data"]["dropped"] == {"held out to pick the checkpoint": 10}


def test_every_figure_in_a_sentence_is_in_the_table(healthy, undertrained):
    for run in (healthy, undertrained):
        number = r"(?<![\w.])\d[\d,.]*\d%?"
        cells = [cell for row in run_table(run.metrics) + change_table(run.metrics) for cell in row]
        in_table = {
            *re.findall(number, " ".join(cells)),
            str(run.metrics["data"]["eval_rows"]),
            "100",
        }  # BLEU is out of 100.
        said = set(re.findall(number, " ".join(findings(run.metrics))))
        assert len(said) > 4
        assert said <= in_table


def test_two_runs_are_compared_by_what_they_write(write, undertrained):
    verdict = compare_runs(RunFolder(undertrained.path), RunFolder(write().path))["verdict"]
    assert (verdict["metric"], verdict["result"]) == ("bleu", "better")


def test_a_few_shot_prompt_is_the_examples_as_plain_text_or_as_turns(tiny_model):
    shots = [Shot(*each) for each in ANSWERS.items()]
    assert nearest_shots(["two boats"], shots)[0][0].question == "boat"
    spec = open_model(Pretrained(tiny_model("llama", chat=True)))
    plain = spec.spell(Prompter(spec, False).prompt("cat", shots[:2]))
    assert plain == "<s>dog\nthe dog runs in the park\n\nboat\na boat drifts down the river\n\ncat\n"
    turns = [*chats(shots[:1])[0]["messages"], {"role": "user", "content": "cat"}]
    expected = spec.tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    assert spec.spell(Prompter(spec, True).prompt("cat", shots[:1])) == expected


@pytest.mark.slow
def test_still_improving_advises_a_command_that_runs(tiny_model, cli, tmp_path):
    tiny.write_rows(tmp_path / "my rows.jsonl", TRAIN)
    words = ["--data", "my rows.jsonl", "--model", tiny_model("gpt2"), "learning_rate=3e-3", "objective.metrics="]
    out = cli("run", "text2text", *words, "lr_scheduler_type=constant", "objective.generation.max_new_tokens=40").out
    command = shlex.split(hfrecipes.load(tmp_path / "runs" / "text2text").metrics["advice"][0]["command"])
    assert command[-1] == "num_train_epochs=6" and "Train for longer: num_train_epochs=6" in out
    assert cli(*command[command.index("run") :]).code == 0
    first, second = (hfrecipes.load(tmp_path / "runs" / name).metrics for name in ("text2text", "text2text-2"))
    assert second["tuned"]["loss"] < first["tuned"]["loss"]


def test_advice_to_train_for_longer_gives_more_minutes_too(write):
    run = write(TRAIN, max_steps=8, minutes=30, lr_scheduler_type="constant", objective={"metrics": []})
    assert {"max_steps": 16, "minutes": 60} in [each["settings"] for each in run.metrics["advice"]]


@pytest.mark.parametrize(
    ("losses", "accuracies", "is_overfitted"),
    [
        ([0.44, 0.52], [0.88, 0.89], False),  # Its outputs got their facts right three times as often.
        ([1.57, 2.26], [0.66, 0.62], True),  # Its BLEU fell by five points.
        ([2.0, 4.0], [0.1, 0.1], True),
    ],
)
def test_a_writer_that_only_grows_surer_of_its_wording_has_not_overfitted(losses, accuracies, is_overfitted):
    task = SimpleNamespace(writes_text=True, evaluator=SimpleNamespace(has_classes=False))
    train = SimpleNamespace(task=task, recipe=SimpleNamespace(training={}))
    splits = SimpleNamespace(train=train, validation="some rows", scored="others")
    log = [{"step": at + 1, "eval_loss": losses[at], "eval_accuracy": accuracies[at]} for at in range(2)]
    evidence = advice.Evidence(splits, SimpleNamespace(stats=lambda: "of outputs"), log, 2, None, None)
    assert bool(advice._overfitted(evidence)) == is_overfitted


def test_overfitting(write):
    rows = [{"source": row["keywords"][0], "target": row["text"]} for row in tiny.sample_rows("keywords.jsonl")]
    run = write(rows[:16], eval_data=rows[16:28], num_train_epochs=40, objective={"metrics": []})
    assert run.metrics["advice"][0]["settings"] == {"load_best_model_at_end": True}
    assert kinds(run)[0] == "overfitted"


@pytest.mark.parametrize(
    ("objective", "key"),
    [
        ({"generation.max_new_tokens": 3}, "objective.generation.max_new_tokens"),
        ({"max_length": 16}, "objective.max_length"),
    ],
)
@pytest.mark.slow_except("objective1")
def test_outputs_or_rows_that_are_cut_off(write, objective, key):
    (advice,) = (each for each in write(objective=objective).metrics["advice"] if each["kind"] == "cut_off")
    assert advice["settings"][key] > next(iter(objective.values()))


def test_outputs_that_do_not_stop(write):
    run = write(max_steps=1, learning_rate=1e-5)
    assert kinds(run) == ["no_stop"]
    assert run.metrics["cut_off"]["tuned"] > 0.5


def test_labels_with_too_few_rows_are_named_and_stay_in_training(tiny_model, tmp_path):
    tickets = tiny.sample_rows("tickets.jsonl")[:100]
    rows = tickets + [{"text": f"odd one {at}", "label": "<odd>"} for at in range(2)]
    run = hfrecipes.run("classify", rows, model=tiny_model("bert"), output=tmp_path / "run", max_steps=1, **QUICK)
    assert kinds(run) == ["too_few_rows"]
    assert "1 label: &lt;odd&gt;" in (run.path / "model" / "README.md").read_text()


GENERAL = tiny.sample_rows("general.jsonl")
KNOWN = chats((row["question"], row["answers"][0]) for row in GENERAL)
SHOP = chats((row["source"], row["target"]) for row in TRAIN[:48])


@pytest.fixture(scope="module")
def tune(tiny_model, tmp_path_factory):
    """Tunes a tiny assistant that has learned the general answers by heart."""
    settings = {**QUICK, "eval_data": SHOP[:2], "eval_strategy": "no", "per_device_train_batch_size": 16}

    def run(data, model, **more):
        return hfrecipes.run(
            "chat", data, model=model, output=tmp_path_factory.mktemp("chat") / "r", **settings, **more
        )

    base = run(KNOWN, tiny_model("llama", chat=True), learning_rate=2e-2, num_train_epochs=50)
    return lambda **more: run(SHOP, base.path, **more)


@pytest.mark.slow
def test_a_ruinous_rate_forgets_a_gentle_one_does_not_and_a_mix_protects(tune, tmp_path):
    ruined, gentle = tune(learning_rate=1e-2, num_train_epochs=8), tune(learning_rate=1e-5)
    general = ruined.metrics["forgetting"]
    assert (general["result"], kinds(ruined)[0]) == ("worse", "forgetting")
    assert general["interval"][0] < general["tuned"] - general["base"] < general["interval"][1] < 0
    assert gentle.metrics["forgetting"]["result"] == "unclear"
    assert "forgetting" not in kinds(gentle)

    tokenizer = tf.AutoTokenizer.from_pretrained(gentle.path / "model")
    model, right = tf.AutoModelForCausalLM.from_pretrained(gentle.path / "model"), 0
    for row, chat in zip(GENERAL, KNOWN, strict=True):
        inputs = tokenizer.apply_chat_template(chat["messages"][:1], add_generation_prompt=True, return_tensors="pt")
        said = tokenizer.decode(model.generate(**inputs, max_new_tokens=24)[0, inputs["input_ids"].shape[1] :])
        right += said.startswith(tuple(row["answers"]))
    assert gentle.metrics["forgetting"]["tuned"] == pytest.approx(right / len(GENERAL), abs=0.02)

    mix = {"data.mix": str(tiny.write_rows(tmp_path / "known.jsonl", KNOWN)), "data.mix_share": 0.6}
    mixed = tune(learning_rate=1e-2, num_train_epochs=8, **mix)
    assert mixed.metrics["forgetting"]["tuned"] > general["tuned"] + 0.25
    assert (mixed.metrics["data"]["train_rows"], mixed.metrics["data"]["mixed_rows"]) == (48, 72)


@pytest.mark.parametrize(
    "search", [{"do_sample": True, "temperature": 5.0}, {"num_beams": 4, "repetition_penalty": 9.0}]
)
def test_general_questions_are_answered_greedily_however_the_recipe_writes(search, tiny_model, monkeypatch):
    recipe = replace(open_recipe("text2text").recipe, objective=TextToText(generation=search))
    task, said = open_task(recipe, open_model(Pretrained(str(tiny_model("t5"))))), []
    monkeypatch.setattr(forgetting, "bundled_rows", lambda name: GENERAL[:3])
    monkeypatch.setattr(forgetting, "ANSWER_TOKENS", 6)
    monkeypatch.setattr(forgetting, "gives_answer", lambda text, answers: bool(said.append(text)))
    model = load_for_use(task, torch.device("cpu"))
    forgetting.with_general_knowledge(NO_SCORE, model, task)
    assert search.items() <= model.generation_config.to_dict().items()

    plain = tf.AutoModelForSeq2SeqLM.from_pretrained(tiny_model("t5"))
    prompts = [torch.tensor([task.prompter.prompt(row["question"])]) for row in GENERAL[:3]]
    assert said[-3:] == [task.spec.detokenize(plain.generate(ids, max_new_tokens=6)[0, 1:].tolist()) for ids in prompts]


def test_an_answer_counts_as_a_word_or_its_start():
    assert [gives_answer(text, ["6", "grape"]) for text in ("It is 6.", "Grapes!", "60", "16")] == [1, 1, 0, 0]


def test_the_bundled_mix_has_none_of_the_general_questions():
    asked = {row["messages"][0]["content"] for row in tiny.sample_rows("everyday.jsonl")}
    assert not asked & {row["question"] for row in GENERAL}


def test_a_mix_is_never_scored_and_a_resume_finds_and_checks_it(tiny_model, cli, tmp_path, monkeypatch):
    tiny.write_rows(tmp_path / "shop.jsonl", SHOP)
    general = tiny.write_rows(tmp_path / "general.jsonl", KNOWN)
    words = ["--data", "shop.jsonl", "--model", tiny_model("llama"), "objective.metrics=", "data.mix=general.jsonl"]
    assert cli("run", "chat", *words, "max_steps=2").code == 0
    folder = RunFolder(tmp_path / "runs" / "chat")
    assert all("shop.jsonl" in row["_place"] for row in folder.read_lines("held_out.jsonl"))
    assert folder.read_metrics()["data"]["dropped"] == {}
    monkeypatch.chdir(tmp_path / "runs")
    assert cli("run", "chat", "--output", "chat", "--resume", "max_steps=3").code == 0
    tiny.write_rows(general, KNOWN[1:])
    assert "data.mix general.jsonl, and the data differs" in cli("run", "chat", "--output", "chat", "--resume").err


def test_running_text_is_mixed_by_its_size(tiny_model, tmp_path):
    (tmp_path / "general.txt").write_text("\n\n".join(row["text"] for row in tiny.sample_rows("articles.jsonl")))
    settings = {"model": tiny_model("gpt2"), "max_steps": 1, "data.eval_limit": 1, **QUICK}
    run = hfrecipes.run("causal_lm", output=tmp_path / "r", **settings, **{"data.mix": str(tmp_path / "general.txt")})
    size = sum(len(row["text"]) for row in tiny.sample_rows("stories.jsonl"))
    assert run.metrics["data"]["mixed_rows"] == pytest.approx(size / 3 / PASSAGE_BYTES, abs=1)
    with pytest.raises(UserError, match="share of the rows of"):
        hfrecipes.run("causal_lm", output=tmp_path / "s", **settings, **{"data.mix_share": 0.5})


def test_a_run_whose_stored_base_has_no_tallies_is_judged_by_perplexity(undertrained, tmp_path):
    shutil.copytree(undertrained.path, tmp_path / "run")
    stored = json.loads((tmp_path / "run" / "base.json").read_text())
    del stored["tallies"]
    (tmp_path / "run" / "base.json").write_text(json.dumps(stored))
    longer = hfrecipes.run("text2text", TRAIN, eval_data=TEST, output=tmp_path / "run", resume=True, num_train_epochs=3)
    assert longer.metrics["verdict"]["metric"] == "perplexity"
