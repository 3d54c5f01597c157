"""Input past a limit is refused by name, and no parser of ours raises anything but our own error."""

import contextlib
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from hfrecipes import UserError, limits
from hfrecipes.api.request import configured, open_recipe
from hfrecipes.data.table import read_table
from hfrecipes.generate.verse.plan import VerseRequest, outline
from hfrecipes.language.forms import parse_form
from hfrecipes.recipe.settings import parse_pairs, read_config
from hfrecipes.research.songnet.patterns import requested_pattern
from tests import tiny
from tests.data.specs import KEYWORDS, LABELS, PAIRS, read
from tests.tasks.helpers import plan_for

ALIASES = "a0: &a0 [x, x, x]\n" + "".join(f"a{at}: &a{at} [{f'*a{at - 1}, ' * 9}]\n" for at in range(1, 12))


def test_the_manual_has_every_limit():
    table = (Path(__file__).parents[1] / "docs" / "limits.md").read_text()
    numbers = set(re.findall(r"\d[\d,]*\d", table))
    assert not [
        name
        for name, value in vars(limits).items()
        if name.isupper() and type(value) is int and f"{value:,}" not in numbers
    ]


def test_flags_and_settings_are_refused_before_torch_is_imported(tmp_path):
    (tmp_path / "deep.yaml").write_text("a: " + "[" * 400 + "]" * 400)
    (tmp_path / "aliases.yaml").write_text(ALIASES)
    cases = [
        ["generate", "chat", "a", "--samples", "100000"],
        ["generate", "chat", "a", "--beams", "100000"],
        ["generate", "chat", "a", "--set", "num_beams=100000"],
        ["generate", "poetry", "--template", "_ " * 300],
        ["run", "chat", "--config", "deep.yaml"],
        ["run", "chat", "--config", "aliases.yaml"],
    ]
    script = f"import sys; from hfrecipes.cli import main; print(*map(main, {cases!r}), 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["2"] * len(cases) + ["False"]
    assert done.stderr.count("limit") == len(cases)


def test_a_line_with_as_many_blanks_as_the_limit_is_written(cli, tiny_model):
    result = cli(
        "generate",
        "poetry",
        "--model",
        tiny_model("llama", max_position_embeddings=2048),
        "--temperature",
        "0",
        "--template",
        "_ " * limits.MAX_BLANKS,
    )
    assert (result.code, len(result.out.split())) == (0, limits.MAX_BLANKS)


def test_too_many_columns_or_labels_are_refused(tmp_path, tiny_model, monkeypatch):
    (tmp_path / "t.csv").write_text(",".join(["source", "target", *map(str, range(3000))]) + "\na,b\n")
    for source in (tmp_path / "t.csv", [{f"key {at}": 1} for at in range(3000)]):
        with pytest.raises(UserError, match="the limit is 2,000"):
            read_table(source, PAIRS)
    monkeypatch.setattr("hfrecipes.tasks.label_map.MAX_LABELS", 3)
    with pytest.raises(UserError, match="4 different labels, and the limit is 3"):
        plan_for("classify", tiny.sample_rows("tickets.jsonl")[:40], **{"model.name": tiny_model("bert")})


@pytest.mark.parametrize("recipe", ["text2text", "chat", "prefer", "keywords2text"])
def test_a_huge_cell_is_cut_before_it_is_tokenized(recipe, tiny_model, monkeypatch):
    import transformers

    def row(text):
        talk = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}]
        cells = {"text2text": {"source": "Hi", "target": text}}
        cells |= {"chat": {"messages": talk}, "prefer": {"prompt": "Hi", "chosen": text, "rejected": "No"}}
        return cells.get(recipe, {"keywords": ["dog"], "text": text})

    call, sizes = transformers.PreTrainedTokenizerBase.__call__, []
    monkeypatch.setattr(
        transformers.PreTrainedTokenizerBase,
        "__call__",
        lambda self, text=None, *a, **k: sizes.append(len(text or "")) or call(self, text, *a, **k),
    )
    model = {"model.name": tiny_model("llama")}
    huge, long = (plan_for(recipe, [row("the dog ran " * times), row("A cat")], **model) for times in (50_000, 600))
    assert max(sizes) < 101_000 and huge.train[0] == long.train[0] and huge.train.stats.truncated == 1


def test_a_huge_document_is_tokenized_in_pieces_to_the_same_tokens(tiny_model, monkeypatch):
    rows = [{"text": " ".join(row["text"] for row in tiny.sample_rows("keywords.jsonl")[:50])}]
    for recipe, family in (("causal_lm", "llama"), ("mlm", "bert")):
        whole = plan_for(recipe, rows, **{"model.name": tiny_model(family)}).train
        with monkeypatch.context() as patch:
            patch.setattr("hfrecipes.modeling.spec._LONGEST_PIECE", 400)
            in_pieces = plan_for(recipe, rows, **{"model.name": tiny_model(family)}).train
        assert [in_pieces[at] for at in range(len(in_pieces))] == [whole[at] for at in range(len(whole))]


def noise(rng, pieces):
    return "".join(rng.choices([*pieces, " ", "\n", "é", "春", "²", "\0", "9" * 5000], k=rng.randint(0, 8)))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_parsers_give_a_result_or_our_own_error(seed, tmp_path):
    rng, file = random.Random(seed), open_recipe("keywords2text")
    keys = [
        "learning_rate",
        "data.limit",
        "data.columns.text",
        "objective.metrics",
        "objective.generation.top_k",
        "seed",
    ]
    keys += [
        "lr_scheduler_kwargs.a.b",
        "lr_scheduler_kwargs",
        "model.new_tokens",
        "lora.r",
        "objective.constraint",
        "data.names",
    ]
    values = [*'[]{}",.:-=1', "1e999", "nan", "none", "true", "[" * 2000]

    def from_file(name, text, parse):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return parse(tmp_path / name)

    parsers = [
        lambda: parse_form(noise(rng, ["8", "A", "-", "iambic", "free", ":", ",", "0", "haiku"])),
        lambda: outline(VerseRequest(rng.choice([None, "couplet"]), noise(rng, "_a'.-"), noise(rng, "_a'."))),
        lambda: requested_pattern(
            {"template": noise(rng, [*"_*，。风", "<s2>", "<s1>"]), "form": noise(rng, "_*，。风")}, {}
        ),
        lambda: configured(
            file, parse_pairs([f"{rng.choice(keys)}{rng.choice(['', '', '.', '.x'])}={noise(rng, values)}"])
        ),
        lambda: from_file(
            "t.yaml", noise(rng, ["a: ", "- ", "&a ", "*a", "? ", "!!int ", "data", *"[]{}:"]), read_config
        ),
        lambda: from_file(
            "t.txt", "__label__a b\n" + noise(rng, ["__label__", "1,2", "[", "'", "]"]), lambda path: read(path, LABELS)
        ),
        lambda: read([{"text": "t", "label": noise(rng, [*"1,.[]'%$e-|", "000"])} for _ in range(3)], LABELS),
        lambda: read([{"keywords": "a", "text": "t"}], KEYWORDS, prompt=noise(rng, [*"{}!:1", "text"])),
    ]
    for parse in parsers * 60:
        with contextlib.suppress(UserError):
            parse()
