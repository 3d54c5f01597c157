import json

import pytest
import sacrebleu
import torch
import transformers as tf

import hfrecipes
from hfrecipes import Data, Pretrained, Recipe
from hfrecipes.modeling.opening import open_model
from hfrecipes.objectives import TextToText
from hfrecipes.tasks.objective import open_task
from tests import tiny

ROW = {"source": "dog, ball", "target": "A dog has a ball."}


def pairs_recipe(folder, **objective):
    return Recipe(
        model=Pretrained(folder),
        data=Data(columns={"source": str, "target": str}),
        objective=TextToText(**objective),
        training={"learning_rate": 1e-2, "disable_tqdm": True, "bf16": False},
    )


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5", "bart"])
def test_only_the_target_and_its_end_are_scored(family, tiny_model):
    spec = open_model(Pretrained(tiny_model(family)))
    (example,) = TextToText().encode(ROW, spec, scoring=False).examples
    labels = [label for label in example["labels"] if label != -100]
    assert spec.tokenizer.decode(labels) == "<s>" * (family == "bart") + "A dog has a ball.</s>"


def test_a_chat_turn_has_one_start_token_and_ends_as_the_template_ends_it(tiny_model):
    spec = open_model(Pretrained(tiny_model("llama", chat=True)))
    (example,) = TextToText().encode(ROW, spec, scoring=False).examples
    turns = [{"role": "user", "content": ROW["source"]}, {"role": "assistant", "content": ROW["target"]}]
    assert spec.tokenizer.decode(example["input_ids"]) + "\n" == spec.tokenizer.apply_chat_template(
        turns, tokenize=False
    )
    assert example["input_ids"].count(spec.tokenizer.bos_token_id) == 1
    assert spec.tokenizer.decode([each for each in example["labels"] if each != -100]) == "A dog has a ball.<|done|>"


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_a_cut_target_gets_no_end_token(family, tiny_model):
    spec = open_model(Pretrained(tiny_model(family)))
    encoded = TextToText(max_length=16).encode(ROW | {"target": "~" * 40}, spec, scoring=False)
    assert encoded.truncated
    assert len(encoded.examples[0]["labels"]) == 16
    assert spec.end_id not in encoded.examples[0]["labels"]


def test_rows_with_no_room_or_too_long_are_counted_with_the_setting_to_raise(tiny_model, tmp_path, caplog):
    rows = [ROW | {"source": "~" * 40}, ROW | {"target": "~" * 40}, *(ROW | {"source": f"d{n}"} for n in range(4))]
    run = hfrecipes.run(pairs_recipe(tiny_model("gpt2"), max_length=24), rows, eval_data=[ROW], output=tmp_path / "run")
    counts = run.metrics["data"]
    assert (counts["rows"], counts["train_rows"], counts["truncated"]) == (6, 5, 1)
    assert counts["dropped"] == {"the prompt leaves no room for the target (raise objective.max_length)": 1}
    assert "Raise objective.max_length" in caplog.text


@pytest.mark.parametrize(("family", "chat"), [("gpt2", False), ("llama", True), ("t5", False)])
@pytest.mark.slow_except("gpt2")
def test_plain_generate_writes_a_learned_60_token_target_and_stops(family, chat, tiny_model, tmp_path):
    """GPT-2's padding token is its end token, which other tools then mask out of the labels."""
    folder = tiny_model(family, chat=chat)
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    target = "A line,\n  indented, " + " ".join(row["text"] for row in tiny.sample_rows("keywords.jsonl")[:2])
    assert len(tokenizer(target)["input_ids"]) >= 60
    row = {"source": "go", "target": target}
    run = hfrecipes.run(pairs_recipe(folder), [row], eval_data=[row], output=tmp_path / "run", max_steps=250)
    model = tiny.auto_class(family).from_pretrained(run.path / "model")
    if chat:
        turn = [{"role": "user", "content": "go"}]
        inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    else:
        inputs = tokenizer("go" if family == "t5" else "go\n", return_tensors="pt")
    new = model.generate(**inputs)[0, 1 if family == "t5" else inputs["input_ids"].shape[1] :]
    assert tokenizer.decode(new) == target + ("<|done|>" if chat else "</s>")
    assert [(each.output, each.status) for each in run.generate("go")] == [(target, "ok")]


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5", "bart"])
@pytest.mark.slow_except("gpt2", "t5")
def test_generation_metrics_pool_references_and_decode_no_label(family, tiny_model, cli, tmp_path, monkeypatch):
    rows = [
        {"keywords": ["dog", "ball"], "text": "A dog has a ball."},
        {"keywords": ["ball", "dog"], "text": "The ball rolls far away from the old dog in the long grass."},
        {"keywords": ["rain", "roof", "cat"], "text": "The cat hears rain on the roof."},
    ]
    decoded, decode = [], tf.PreTrainedTokenizerFast._decode

    def watched(self, token_ids, **options):
        decoded.extend(torch.tensor(token_ids).reshape(-1).tolist())
        return decode(self, token_ids, **options)

    monkeypatch.setattr(tf.PreTrainedTokenizerFast, "_decode", watched)
    words = ["--model", tiny_model(family), "--data", tiny.write_rows(tmp_path / "rows.jsonl", rows), "--json"]
    words.append("objective.generation.max_new_tokens=30")
    scores = json.loads(cli("eval", "keywords2text", *words).out)
    outputs = [json.loads(line)["output"] for line in cli("generate", "keywords2text", *words).out.splitlines()]
    texts = [row["text"] for row in rows]
    references = [[texts[0], texts[0], texts[2]], [texts[1], texts[1], None]]
    assert scores["bleu"] == pytest.approx(sacrebleu.corpus_bleu(outputs, references, lowercase=True).score)
    assert scores["all_covered"] == 1.0
    assert scores["free_all_covered"] < 1.0
    assert min(decoded) >= 0


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
@pytest.mark.parametrize("free", [["--free"], []])
@pytest.mark.slow_except("gpt2", "t5")
def test_greedy_outputs_are_the_same_together_and_alone(family, free, tiny_model, cli):
    inputs = ["dog", "rain, roof, stainless steel, cat, garden wall"]
    words = ["--model", tiny_model(family), "--json", "--temperature", "0", "--max-new-tokens", "40", *free]
    together = cli("generate", "keywords2text", *inputs, *words).out
    assert len(together.splitlines()) == 2
    assert together == "".join(cli("generate", "keywords2text", each, *words).out for each in inputs)


def test_keywords_are_drawn_from_bare_text_afresh_each_epoch(tiny_model):
    from hfrecipes.data.table import read_table
    from hfrecipes.recipe.catalog import find_recipe, load_recipe
    from hfrecipes.tasks.dataset import Examples

    recipe, spec = load_recipe(find_recipe("keywords2text")).recipe, open_model(Pretrained(tiny_model("t5")))
    texts = [{"text": row["text"]} for row in tiny.sample_rows("keywords.jsonl")[:5]]
    examples = Examples(
        read_table([*texts, {"text": "of the"}], recipe.data), recipe, open_task(recipe, spec), seed=0, scoring=False
    )
    assert examples.dropped == {"no keywords, and none to draw from the text": 1}

    def prompts(epoch):
        examples.epoch = epoch
        return [spec.detokenize(examples[at].input_ids) for at in range(5)]

    assert prompts(0) != prompts(1) == prompts(1)
    assert all(2 <= prompt.count(",") <= 4 for prompt in prompts(1))


@pytest.mark.parametrize("family", ["gpt2", "t5"])
@pytest.mark.slow_except("gpt2")
def test_the_keyword_constraint_changes_only_the_outputs_that_need_it(family, tiny_model, tmp_path):
    rows = [{"keywords": ["dog", "ball"], "text": "A dog has a ball."}]
    settings = {"model": tiny_model(family), "max_steps": 40, "learning_rate": 1e-2, "output": tmp_path / "run"}
    run = hfrecipes.run("keywords2text", rows, eval_data=rows, **settings)
    free, kept = (run.generate(["river", "dog, ball"], free=free) for free in (True, False))
    assert free[1].output == kept[1].output == rows[0]["text"]
    assert "river" not in free[0].output and "river" in kept[0].output.lower()


def test_sampling_spreads_keywords_over_the_usual_length_and_not_the_budget(tiny_model, tmp_path):
    rows = [{"keywords": ["dog", "ball"], "text": "A dog has a ball."}]
    run = hfrecipes.run("keywords2text", rows, eval_data=rows, model=tiny_model("gpt2"), output=tmp_path / "run")
    for each in run.generate("dog, river", samples=8, seed=0, max_new_tokens=200):
        assert "dog" in each.output[:100].lower() and "river" in each.output[:100].lower()


def test_the_verdict_has_an_interval_against_copying_the_input(tiny_model, tmp_path):
    rows = [{"source": f"the dog ran {n} miles", "target": f"the dog ran {n} miles home"} for n in range(12)]
    recipe = pairs_recipe(tiny_model("gpt2"), metrics=["bleu"], generation={"max_new_tokens": 2})
    metrics = hfrecipes.run(recipe, [ROW], eval_data=rows, output=tmp_path / "run", max_steps=1).metrics
    copied = sacrebleu.corpus_bleu([row["source"] for row in rows], [[row["target"] for row in rows]]).score
    assert metrics["base"]["baseline_bleu"] == metrics["tuned"]["baseline_bleu"] == pytest.approx(copied)
    rival = {(each["against"], each["metric"]): each for each in metrics["verdict"]["rivals"]}["baseline", "bleu"]
    assert rival["difference"] == pytest.approx(metrics["tuned"]["bleu"] - copied)
    assert rival["interval"][1] < 0 and rival["result"] == "worse"
