"""What the user can fix gets a line or two with the fix, exit status 2, and no run folder."""

import subprocess
import sys

import pytest

from hfrecipes.invocation import quoted
from hfrecipes.recipe.catalog import bundled_names
from hfrecipes.terminal import plain
from tests import tiny

MISTAKES = [
    ("run keyword2text", "Did you mean keywords2text?"),
    ("run nothing.py", "no recipe file nothing.py"),
    ("run broken.py", "broken.py, line 2: NameError"),
    ("run raising.py --model GPT2 --data rows.jsonl", "mapper failed on rows.jsonl, line"),
    ("run causal_lm --data missing.csv", "missing.csv"),
    ("run causal_lm --data odd.csv", "data.columns.text="),
    ("run causal_lm learning_rat=1", "Did you mean learning_rate?"),
    ("run causal_lm max_length=8", "Did you mean objective.max_length?"),
    ("run causal_lm data.limt=8", "Did you mean data.limit?"),
    ("run causal_lm learning_rate=fast", "takes a number"),
    ("run causal_lm eval_strategy=often", "one of no, steps, epoch"),
    ("run causal_lm evaluation_strategy=steps", "Use eval_strategy"),
    ("run causal_lm warmup_ratio=0.1", "Use warmup_steps"),
    ("run causal_lm report_to=nowhere", "not an installed tracker"),
    ("run causal_lm output_dir=x", "Use --output"),
    ("run causal_lm hub_token=x", "hf auth login"),
    ("run causal_lm per_device_train_batch_size=0", "at least 1"),
    ("run causal_lm --model far/away --minutes 5 pruning.sparsity=0.5", "--minutes cannot plan pruning"),
    ("run causal_lm --learning-rate 1", "learning_rate=VALUE"),
    ("run causal_lm learning_rate 1", "key=value"),
    ("run causal_lm --config bad.yaml", "bad.yaml, line 2"),
    ("run causal_lm --config none.yaml", "none.yaml"),
    ("run causal_lm --resume", "no run to resume"),
    ("run causal_lm --model BERT", "is a masked model, and this recipe trains causal ones"),
    ("run mlm --model GPT2", "or the recipe causal_lm"),
    ("run poetry --model BERT", "is a masked model"),
    ("run causal_lm --model ./nowhere", "no folder ./nowhere"),
    ("run causal_lm --model far/away", "Hub cannot be reached"),
    ("run causal_lm --model huge", "choose a smaller --model"),
    ("run causal_lm --model GPT2 --data far/away", "cannot be reached"),
    ("run causal_lm --model GPT2 objective.max_length=9999", "at most 512"),
    ("run causal_lm --model GPT2 lora.targets=q_proj", "It has: c_attn"),
    ("run mlm --model BERT --data chinese.jsonl", "unknown to the tokenizer"),
    ("eval causal_lm --model GPT2 objective.stride=9999", "from 1 to the window"),
    ("eval causal_lm learning_rate=1", "does not train"),
    ("eval pretrain_gpt", "random weights"),
    ("generate keywords2text --model GPT2", "Give the keywords"),
    ("generate keywords2text dog,cat,ball --model GPT2 --max-new-tokens 1", "Refused"),
    ("generate causal_lm hi --model GPT2 --form haiku", "--form is for verse"),
    ("generate causal_lm hi --model GPT2 --set topk=1", "Did you mean top_k?"),
    ("generate causal_lm hi --model GPT2 --beams 2 --samples 3", "needs as many --beams"),
    ("generate poetry --model GPT2 --form sonet", "Did you mean sonnet?"),
    ("generate poetry --model GPT2 --form haiku --template draft.txt", "no template file"),
    ("push nowhere me/x", "not a run"),
    ("copy causal_lm broken.py", "already exists"),
]


@pytest.fixture
def files(tmp_path):
    (tmp_path / "broken.py").write_text("x = 1\nRECIPE = missing\n")
    (tmp_path / "raising.py").write_text(
        "from hfrecipes import *\nfrom hfrecipes.objectives import CausalLM\nRECIPE = Recipe(model=Pretrained('x'),"
        " data=Data(columns={'text': str}), objective=CausalLM(), mapper=lambda row: row['nope'])"
    )
    (tmp_path / "odd.csv").write_text("alpha,beta\na,b\nc,d\n")
    (tmp_path / "bad.yaml").write_text("seed: 1\nseed: 2\n")
    tiny.write_rows(tmp_path / "rows.jsonl", tiny.sample_rows("notes.jsonl")[:10])
    tiny.write_rows(tmp_path / "chinese.jsonl", [{"text": "春风到，花枝俏。" * n} for n in range(1, 11)])


@pytest.mark.parametrize(("command", "said"), MISTAKES, ids=[command for command, _ in MISTAKES])
def test_a_mistake_is_explained(command, said, cli, files, tiny_model, tmp_path):
    if "huge" in command:
        tiny.config_for("llama", hidden_size=2**16, num_hidden_layers=40).save_pretrained(tmp_path / "huge")
        tiny.tokenizer_for("llama").save_pretrained(tmp_path / "huge")
    result = cli(*(tiny_model(word.lower()) if word in ("GPT2", "BERT") else word for word in command.split()))
    message = result.err[result.err.find("Error: ") :]
    assert result.code == 2
    assert said in message
    assert len(message.splitlines()) <= 2
    assert not (tmp_path / "runs").exists()


def test_help_list_and_mistakes_in_flags_do_not_import_torch():
    script = (
        "import contextlib, sys\nfrom hfrecipes.cli import main\n"
        "for words in (['--help'], ['run', '--help'], ['list'], ['run', 'nope'], ['run', 'mlm', '--nope']):\n"
        "    with contextlib.suppress(SystemExit): main(words)\n"
        "assert not {'torch', 'transformers', 'datasets'} & sys.modules.keys()"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "[keywords], text" in done.stdout
    assert all(f"\n{name} " in done.stdout for name in bundled_names())


def test_wiki_ppl_says_that_the_hub_is_unreachable_and_records_its_sample(cli, tiny_model, tmp_path):
    result = cli("run", "recipes/wiki_ppl.py", "--model", tiny_model("gpt2"), "max_steps=1", "data.eval_limit=2")
    assert "cannot be reached, so the recipe's sample is used" in result.err
    assert "the recipe's sample, articles.jsonl" in result.out
    assert "the recipe's sample" in (tmp_path / "runs/wiki_ppl/model/README.md").read_text()


def test_terminal_escapes_come_out_as_text():
    assert plain("a\x1b[2Jb\n\tc") == "a\\u001b[2Jb\n\tc"


@pytest.mark.parametrize("text", ["it's here", "it's $HOME", "it's `id`", 'it\'s "so"', "it's\\", "plain"])
def test_a_suggested_input_reaches_the_program_as_it_was(text):
    assert subprocess.check_output(["sh", "-c", f"printf %s {quoted(text)}"], text=True) == text
