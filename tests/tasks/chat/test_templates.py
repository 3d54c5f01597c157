"""What is trained is what is prompted, under today's chat templates."""

import json
import shutil
import signal
from datetime import date
from pathlib import Path

import pytest
import torch
import transformers as tf

import hfrecipes
from hfrecipes import Pretrained, UserError
from hfrecipes.modeling import opening
from hfrecipes.modeling.opening import open_model
from hfrecipes.objectives import Chat
from tests import tiny
from tests.api.test_faults import assert_same_run, at_step
from tests.tasks.chat import templates
from tests.tasks.helpers import plan_for

QUESTION = {"role": "user", "content": "Is the dog in?"}
PLAIN = {"role": "assistant", "content": "The dog is in."}
REASONED = PLAIN | {"reasoning_content": "I saw it."}
INLINE = {"role": "assistant", "content": "<think>\nI saw it.\n</think>\n\nThe dog is in."}
MEMORISE = {"max_steps": 80, "learning_rate": 2e-2, "bf16": False, "disable_tqdm": True}


@pytest.fixture
def model_with(tiny_model, tmp_path):
    def folder(template):
        shutil.copytree(tiny_model("llama"), tmp_path / "base", dirs_exist_ok=True)
        (tmp_path / "base" / "chat_template.jinja").write_text(template)
        return str(tmp_path / "base")

    return folder


def last_reply(spec, messages):
    """The text that is scored last, once the tokens before it are seen to be the template's own prompt."""
    result = Chat().encode({"messages": messages}, spec, scoring=False)
    example = result.examples[-1]
    prompt = spec.tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=False)
    assert example["input_ids"][: len(prompt)] == prompt
    assert example["labels"][len(prompt) - 1 :] == [-100, *example["input_ids"][len(prompt) :]]
    return spec.spell(example["labels"][len(prompt) :]), result.warnings


@pytest.mark.parametrize("history", [[], [QUESTION, PLAIN]])
@pytest.mark.parametrize(
    ("name", "plain", "reasoned"),
    [
        ("MAY_REASON", "<think>\n\n</think>\n\n", "<think>\nI saw it.\n</think>\n\n"),
        ("OPENS_BLOCK", "\n</think>\n\n", "I saw it.\n</think>\n\n"),
        ("DROPS_REASONING", "\n</think>\n\n", "I saw it.\n</think>\n\n"),
        ("KEEPS_CONTENT", "\n</think>\n\n", "\nI saw it.\n</think>\n\n"),
        ("CHANNELS", "<mask>final\n", "<mask>notes\nI saw it.<pad><|turn|>assistant\n<mask>final\n"),
        *((name, "", "<think>\nI saw it.\n</think>\n\n") for name in ("DEFAULT_SYSTEM", "DATED", "MOVES_NOTE")),
        ("STRIPS_REASONING", "", "<think>\nI saw it.\n</think>\n\n"),
    ],
)
def test_a_reply_follows_its_own_prompt_and_closes_what_that_opens(name, plain, reasoned, history, model_with):
    spec = open_model(Pretrained(model_with(getattr(templates, name))))
    for answer, lead in ((PLAIN, plain), (REASONED, reasoned), (INLINE, reasoned)):
        assert last_reply(spec, [*history, QUESTION, answer]) == (f"{lead}The dog is in.<|done|>", [])


def test_a_template_that_prints_only_parts_gets_parts(model_with):
    spec = open_model(Pretrained(model_with(templates.ONLY_PARTS)))
    (example,) = Chat().encode({"messages": [QUESTION, PLAIN]}, spec, scoring=False).examples
    assert spec.detokenize(example["input_ids"]) == "user\nIs the dog in?\nassistant\nThe dog is in."


def test_reasoning_that_is_switched_off_is_named_as_not_learned(model_with):
    spec = open_model(Pretrained(model_with(templates.OPENS_BLOCK), template_options={"enable_thinking": False}))
    assert last_reply(spec, [QUESTION, PLAIN]) == ("The dog is in.<|done|>", [])
    reply, (warning,) = last_reply(spec, [QUESTION, REASONED])
    assert (reply, "reasoning is not learned" in warning.what) == ("The dog is in.<|done|>", True)


def test_a_block_that_cannot_be_closed_and_an_option_that_is_not_read_are_refused(model_with):
    rows, model = [{"messages": [QUESTION, PLAIN]}], model_with(templates.UNKNOWN_BLOCK)
    with pytest.raises(UserError, match=r"ends its prompt with <\|ponder\|>"):
        plan_for("chat", rows, **{"model.name": model})
    with pytest.raises(UserError, match="does not read it"):
        plan_for("chat", rows, **{"model.name": model, "model.template_options.enable_thinking": "false"})


@pytest.mark.parametrize("name", ["OPENS_BLOCK", "DROPS_REASONING", "CHANNELS"])
@pytest.mark.slow_except("OPENS")
def test_reasoning_from_a_file_is_learned_and_kept_apart_from_the_answer(name, model_with, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": [QUESTION, REASONED]}])
    model = model_with(getattr(templates, name))
    run = hfrecipes.run("chat", data, eval_data=data, model=model, output=tmp_path / "run", **MEMORISE)
    (found,) = run.generate(QUESTION["content"])
    assert (found.output, found.status, found.note) == ("The dog is in.", "ok", "reasoning: I saw it.")


@pytest.mark.parametrize("options", [{}, {"model.template_options.enable_thinking": False}])
@pytest.mark.slow_except("options0")
def test_a_target_is_written_outside_the_block_here_and_by_the_cards_code(options, model_with, tmp_path, capsys):
    rows, model = [{"source": "The morning", "target": "is cold."}], model_with(templates.OPENS_BLOCK)
    run = hfrecipes.run("text2text", rows, eval_data=rows, model=model, output=tmp_path / "run", **MEMORISE, **options)
    assert [each.output for each in run.generate("The morning")] == ["is cold."]
    written = tf.pipeline("text-generation", run.path / "model")([{"role": "user", "content": "The morning"}])
    assert written[0]["generated_text"][-1]["content"] == ("is cold." if options else "\n</think>\n\nis cold.")
    code = (run.path / "model" / "README.md").read_text().partition("```python\n")[2].partition("```")[0]
    capsys.readouterr()
    exec(code.partition("\n")[2], {"name": run.path / "model"})
    assert capsys.readouterr().out == "is cold.\n"


def test_a_templates_date_stays_that_of_the_runs_first_day(model_with, cli, monkeypatch):
    def on_day(day):
        monkeypatch.setattr(opening, "date", type("date", (date,), {"today": lambda: date(2025, 3, day)}))

    words = ["run", "chat", "--model", model_with(templates.DATED), "max_steps=3", "data.limit=8", "data.eval_limit=2"]
    on_day(1)
    assert "fixed at 2025-03-01" in cli(*words, "--output", "whole").err
    with monkeypatch.context() as patch:
        at_step(patch, 2, lambda: signal.raise_signal(signal.SIGTERM))
        cli(*words, "--output", "broken")
    on_day(2)
    cli(*words, "--output", "broken", "--resume")
    assert_same_run("whole", "broken")
    tokenizer = tf.AutoTokenizer.from_pretrained("broken/model")
    assert "01 March 2025" in tokenizer.apply_chat_template([QUESTION], tokenize=False)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.slow_except("True")
def test_lora_teaches_a_stop_token_whose_row_was_never_trained(tied, tiny_model, tmp_path):
    """The row is the same as other unused ones, so that no change to the body can single it out."""
    rows = [{"messages": [QUESTION, PLAIN]}]
    base = Path(shutil.copytree(tiny_model("llama", chat=True, tie_word_embeddings=tied), tmp_path / "base"))
    model = tf.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    done = tf.AutoTokenizer.from_pretrained(base).convert_tokens_to_ids("<|done|>")
    model.lm_head.weight.data[[3, done, *range(600, 640)]] = 0
    model.save_pretrained(base)
    run = hfrecipes.run("chat", rows, eval_data=rows, model=base, output=tmp_path / "run", lora=True, **MEMORISE)
    assert [(each.output, each.status) for each in run.generate(QUESTION["content"])] == [("The dog is in.", "ok")]
    trained = json.loads((run.path / "adapter" / "adapter_config.json").read_text())["trainable_token_indices"]
    assert list(trained.values()) == [[done]] * (1 if tied else 2)


def test_a_model_whose_replies_do_not_stop_is_said_not_to_be_ready(tiny_model, cli):
    settings = ["max_steps=1", "data.eval_limit=3", "objective.generation.max_new_tokens=3"]
    said = cli("run", "chat", "--model", tiny_model("llama", chat=True), *settings)
    assert "Not ready to use: most outputs ran to the limit" in said.out
