"""Every `data.*` and `objective.*` setting of every recipe is honoured or refused."""

import csv
import dataclasses
import json
from dataclasses import dataclass
from unittest import mock

import openpyxl
import pytest
import torch

from hfrecipes import UserError
from hfrecipes.api.plan import Planner
from hfrecipes.api.request import RunRequest, open_recipe
from hfrecipes.data.spec import Data
from hfrecipes.evaluate.scores import Measurement, score_from
from hfrecipes.generate.engine import TorchEngine
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.generate.predictor import Prediction
from hfrecipes.recipe.catalog import bundled_names
from hfrecipes.stages.pipeline import stages_of
from tests import tiny
from tests.tasks.helpers import SCRATCH, model_for

FAMILIES = dict.fromkeys(["classify", "prune", "tag", "embed", "mlm", "coherence", "next_sentence"], "bert")
FROM_SCRATCH = ("electra", "songnet", "pretrain_gpt", "keywords2text_reformer")
TICKETS = [row | {"shop": at % 5} for at, row in enumerate(tiny.sample_rows("tickets.jsonl")[:40])]
PAIRS = [{"source": row["text"], "target": row["label"]} for row in TICKETS]
POLISH = [
    {"text": text, "label": "ab"[at % 2], "spans": [{"start": 0, "end": 6, "label": "a"}], "query": "co"}
    | {"passage": text}
    for at, text in enumerate(f"Paczka numer{at} nie przyjechala" for at in range(20))
]
MEASURED = Measurement({"loss": 2.0}, {"nll": torch.tensor([10.0]), "count": torch.tensor([5.0])}, {})
ORDERS = [{"text": f"{at} teas for Ada", "count": at, "name": "Ada", "shop": "north"} for at in range(20)]


@dataclass
class Case:
    """Setting the key to `value` changes `what` of the recipe's plan, or with `refused` is an error that names it."""

    recipe: str
    value: object
    what: str = "refused"
    beside: dict = dataclasses.field(default_factory=dict)
    data: object = None
    """Rows, or the name of one of `files`."""
    scored: str | None = None
    """The argument by which the same rows are given to score."""


def same_answer(rows, free):
    return [Prediction("春风，")] * len(rows)


def empty_outputs(model, tokenizer, prompts, keywords, config, restrictions):
    return [[]] * config.num_return_sequences


def observe(plan, what):
    if what == "rows":
        return [[dict(row) for row in each.table.rows] for each in (plan.train, plan.scored)], plan.stream is None
    if what == "examples":
        return [repr(each[at]) for each in (plan.train, plan.scored) for at in range(len(each))]
    if what == "config":
        return json.dumps(plan.spec.config.to_dict(), default=str)
    if what == "guarantee":
        return plan.task.settings.constraint
    if what == "metrics":
        return list(score_from(MEASURED, same_answer, plan.scored).metrics)
    if what == "stages":
        return stages_of(plan)
    if what == "inputs":
        return plan.recipe.data.input_columns, plan.recipe.data.required
    model = model_for(plan) if what != "weights" else plan.task.load(torch.float32)
    torch.manual_seed(0)
    if what == "weights":
        plan.task.start(model, (plan.train[at] for at in range(len(plan.train))))
        rates = [module.p for module in model.modules() if isinstance(module, torch.nn.Dropout)]
        return rates, [(weight.requires_grad, bool(weight.any())) for weight in model.parameters()]
    if what == "loss":
        return plan.task.loss(model.train()).sums(plan.train.batch(range(4), "cpu")).loss.sum().item()
    if what == "generation":
        return model.generation_config.to_dict()
    if what == "predictor":
        rows, options = [next(plan.scored.mapped_rows())], GenerationOptions(max_new_tokens=4)
        return plan.task.predict(TorchEngine(model.eval(), plan.spec), rows, options)
    if what == "candidates":
        with mock.patch("hfrecipes.tasks.table.task.search", side_effect=empty_outputs) as search:
            rows = [next(plan.scored.mapped_rows())]
            plan.task.predict(TorchEngine(model.eval(), plan.spec), rows, GenerationOptions())
        return search.call_args.args[-1].num_return_sequences
    if what == "vector":
        [[found]] = plan.task.predict(TorchEngine(model.eval(), plan.spec), [{"query": "a"}], GenerationOptions())
        return found
    raise AssertionError(what)


FIRST_SHEET = {"data.sheet": "Sheet"}
WINDOWS = {"chat": 48, "prefer": 64, "keywords2text": 48, "table2text": 160, "extract": 100}
NO_MODEL = {"model.name": None}

DATA = {
    "columns": [Case("classify", {"label": "shop"}, "rows", data=TICKETS)],
    "optional": [Case("poetry", [], "inputs")],
    "inputs": [Case("classify", ["text"], "inputs")],
    "unit": [Case("causal_lm", "line", "rows", data="lines.txt")],
    "sample": [Case("causal_lm", "notes.jsonl", "rows"), Case("classify", "notes.jsonl", data=TICKETS)],
    "hub": [Case("classify", "some/rows", data=TICKETS)],  # Honoured in tests/data/test_hub.py, as is hub_rows.
    "hub_rows": [Case("classify", 5, data=TICKETS)],
    "public": [Case("classify", "--data some/rows", data=TICKETS)],
    "limit": [Case("classify", 20, "rows", data=TICKETS)],
    "eval_limit": [
        Case("classify", 3, "rows", data=TICKETS),
        Case("classify", 3, "rows", data=TICKETS, scored="eval_data"),
    ],
    "eval_size": [
        Case("classify", 10, "rows", data=TICKETS, scored="test_data"),
        Case("extract", 10, data=ORDERS, scored="test_data"),
        Case("classify", 10, data=TICKETS, scored="eval_data"),
    ],
    "group_by": [
        Case("classify", "shop", "rows", data=TICKETS),
        Case("classify", "shop", data=TICKETS, scored="eval_data"),
    ],
    "prompt": [Case("text2text", "Q: {source}", "examples", data=PAIRS), Case("classify", "{text}!", data=TICKETS)],
    "list_separator": [Case("keywords2text", "+", "rows", data="keywords.csv"), Case("text2text", "+", data=PAIRS)],
    "encoding": [
        Case("causal_lm", "cp1252", "rows", data="lines.txt"),
        Case("classify", "cp1252", beside=FIRST_SHEET, data="two.xlsx"),
    ],
    "separator": [Case("causal_lm", ";", "rows", data="marks.csv"), Case("classify", ";", data=TICKETS)],
    "sheet": [
        Case("classify", "second", "rows", FIRST_SHEET, "two.xlsx"),
        Case("causal_lm", "second", data="marks.csv"),
    ],
    "quoted": [Case("causal_lm", False, "rows", data="quoted.csv"), Case("classify", False)],
    "cut_at": [Case("causal_lm", "lines", "rows", data="lines.txt"), Case("causal_lm", "lines", data="marks.csv")],
    "labels": [Case("classify", "as_written", "rows", data="numbers.csv"), Case("text2text", "several", data=PAIRS)],
    "declared_labels": [Case("classify", [[name.upper(), ""] for name in "ab"], "rows", data=POLISH)],
    "unlabelled": [Case("classify", "missing.txt", "missing")],
    "partly_labelled": [Case("tag", True, "rows", data=POLISH + [{"text": "Nic tu nie ma"}] * 30), Case("chat", True)],
    "skip_bad_lines": [Case("classify", True, "rows", data="broken.jsonl")],
    "streaming": [Case("classify", True, "rows", {"max_steps": 1, "data.limit": None}, TICKETS)],
    "max_dropped": [Case("classify", 1, "rows", data=TICKETS + [{"label": "no text"}] * 50)],
    "mix": [Case("chat", "sample", "rows")],
    "mix_share": [Case("chat", 0.5, "rows", {"data.mix": "sample"}), Case("chat", 0.5)],
}

# A setting that an objective inherits is tried on each of them.
COMMON = {
    "max_length": lambda recipe: Case(recipe, WINDOWS.get(recipe, 12), "examples", {"data.max_dropped": 1}),
    "generation": lambda recipe: Case(recipe, {"repetition_penalty": 1.5}, "generation"),
    "copy_weight": lambda recipe: Case(recipe, 5, "loss"),
    "chat_template": lambda recipe: Case(recipe, False, "examples"),
    "mask_share": lambda recipe: Case(recipe, 0.5, "examples"),
    "whole_word": lambda recipe: Case(recipe, True, "examples"),
    "scale": lambda recipe: Case(recipe, 2, "loss"),
    "dropout": lambda recipe: Case(recipe, 0.3, "weights"),
    "metrics": lambda recipe: Case(recipe, ["no_such_metric"]),
    "small_model": lambda recipe: Case(recipe, "some/model"),  # Honoured in tests/tasks/seq2seq/test_small_model.py.
    # test_own_functions.py has these three where they are honoured.
    "primary_metric": lambda recipe: Case(recipe, "no_such_metric"),
    "checker": lambda recipe: Case(recipe, "no_such_function"),
    "loss": lambda recipe: Case(recipe, "no_such_function"),
}
OBJECTIVES = {
    "causal_lm": {
        "stride": [Case("causal_lm", 3, "examples", {"objective.max_length": 16})],
        "metrics": [Case("causal_lm", ["word_perplexity"], "metrics")],
    },
    "keywords2text": {
        "constraint": [Case("keywords2text", {"exact": True}, "guarantee")],
        "constrained": [Case("keywords2text", False, "metrics"), Case("text2text", False)],
        "metrics": [Case("keywords2text", ["bleu"], "metrics")],
        "generation": [COMMON["generation"]("keywords2text"), Case("keywords2text", {"temperature": 0.5})],
        "chat_template": [COMMON["chat_template"]("keywords2text"), Case("keywords2text_reformer", True)],
    },
    "table2text": {
        "constraint": [Case("table2text", {"exact": True})],
        "constrained": [Case("table2text", False, "metrics")],
        "candidates": [
            Case("table2text", 2, "candidates"),
            Case("table2text", 2, beside={"objective.constrained": False}),
        ],
        "metrics": [Case("table2text", ["bleu"], "metrics")],
    },
    "extract": {
        "constraint": [Case("extract", {"exact": True})],
        "constrained": [Case("extract", False, "predictor")],
        "schema": [Case("extract", "schema.json", "examples", {"objective.fields": ["count", "name"]}, ORDERS)],
        "fields": [Case("extract", ["name"], "examples", data=ORDERS)],
        "context": [Case("extract", [], "examples", {"objective.fields": ["name"]}, ORDERS)],
        "encoder": [Case("extract", "some/model")],  # Both are honoured in tests/tasks/extract/test_extract_tagger.py.
        "multilingual_encoder": [Case("extract", "some/model")],
        "metrics": [Case("extract", ["recall"], "metrics")],
    },
    "chat": {"metrics": [Case("chat", ["exact_match"], "metrics")]},
    "prefer": {"beta": [Case("prefer", 0.5, "beta")]},
    "classify": {
        "task": [Case("classify", "regression", "config", {"data.columns.label": "shop"}, TICKETS)],
        "pooling": [Case("classify", "own", "loss")],
        "class_weights": [Case("classify", "balanced", "config")],
        "head": [Case("classify", "random", "stages")],
        "tune": [Case("classify", False, "stages")],
        # Honoured in tests/stages/test_tuning.py.
        "cross_validate": [
            Case("classify", True, beside={"objective.tune": False}),
            Case("classify", True, beside={"load_best_model_at_end": True}),
            Case("classify", True, beside={"eval_steps": 1}),
            Case("prune", True),
        ],
        "sentence_encoder": [Case("classify", "tiny", "model", NO_MODEL), Case("classify", "some/model")],
        "tone_encoder": [Case("classify", "tiny", "model", NO_MODEL), Case("classify", "some/model")],
        "multilingual_encoder": [
            Case("classify", "tiny", "model", NO_MODEL, POLISH),
            Case("prune", "tiny", "model", NO_MODEL, POLISH),
            Case("classify", "tiny", beside=NO_MODEL | {"objective.sentence_encoder": ""}),
        ],
        "pair_encoder": [Case("classify", "tiny", "model", NO_MODEL, [row | {"text_pair": "so"} for row in TICKETS])],
    },
    "tag": {"multilingual_encoder": [Case("tag", "tiny", "model", NO_MODEL, POLISH), Case("tag", "some/model")]},
    "embed": {
        "query_prompt": [Case("embed", "the ", "examples")],
        "passage_prompt": [Case("embed", "the ", "examples")],
        "side": [Case("embed", "passage", "vector", {"objective.passage_prompt": "the "})],
        "multilingual_encoder": [Case("embed", "tiny", "model", NO_MODEL, POLISH), Case("embed", "some/model")],
    },
    "mlm": {},
    "electra": {
        "whole_word": [Case("electra", True), Case("electra", True, "examples", {"model.vocabulary": "bpe"})],
        "generator_weight": [Case("electra", 3, "loss")],
        "discriminator_weight": [Case("electra", 3, "loss")],
        "temperature": [Case("electra", 0, "loss")],
        "share_embeddings": [Case("electra", False, "weights")],
        "generator": [Case("electra", "tiny", "not a generator")],
    },
    "coherence": {"train_encoder": [Case("coherence", True, "weights")]},
    "next_sentence": {"candidates": [Case("next_sentence", 5, "examples")]},
    "songnet": {
        "max_length": [Case("songnet", 48, "examples", {"data.eval_limit": 16, "data.max_dropped": 1})],
        "reveal": [Case("songnet", 0, "examples")],
        "constrained": [Case("songnet", False, "predictor")],
        "integrity_model": [Case("songnet", "tiny gpt2", "metrics")],
        "metrics": [Case("songnet", ["rhyme"], "metrics")],
    },
}


def objective_fields(recipe):
    return [field.name for field in dataclasses.fields(open_recipe(recipe).recipe.objective)]


def all_cases():
    for name, cases in DATA.items():
        yield from (pytest.param(f"data.{name}", case, id=f"data.{name}-{case.what}") for case in cases)
    tried = set()
    for recipe, own in OBJECTIVES.items():
        for name in objective_fields(recipe):
            inherited = [COMMON[name](recipe)] if name in COMMON else []
            marks = [pytest.mark.slow] if name in tried and name not in own else []
            tried.add(name)
            for case in own.get(name, inherited):
                yield pytest.param(f"objective.{name}", case, id=f"{recipe}-{name}-{case.what}", marks=marks)


def test_every_setting_of_every_recipe_has_a_case():
    assert DATA.keys() == {field.name for field in dataclasses.fields(Data)} - {"names"}
    covered = {type(open_recipe(recipe).recipe.objective) for recipe in OBJECTIVES}
    assert covered == {type(open_recipe(recipe).recipe.objective) for recipe in bundled_names()}
    for recipe, own in OBJECTIVES.items():
        assert own.keys() <= set(objective_fields(recipe)) <= own.keys() | COMMON.keys()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, texts = tmp_path_factory.mktemp("files"), [row["text"].replace(",", "") for row in TICKETS]
    (folder / "lines.txt").write_text("\n".join(f"{text} Café." for text in texts), encoding="utf-8")
    (folder / "marks.csv").write_text("text\n" + "\n".join(f"{text};" for text in texts))
    (folder / "quoted.csv").write_text("text,n\n" + "\n".join(f'"{text}",1' for text in texts))
    (folder / "keywords.csv").write_text("keywords,text\n" + "\n".join(f"a+b{at},a b{at}" for at in range(20)))
    with (folder / "numbers.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *((text, f"{at % 2},5") for at, text in enumerate(texts))])
    (folder / "broken.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in TICKETS) + "{broken\n")
    (folder / "schema.json").write_text('{"properties": {"name": {"type": "string"}, "count": {"type": "string"}}}')
    book = openpyxl.Workbook()
    for sheet, rows in ((book.active, TICKETS[:20]), (book.create_sheet("second"), TICKETS[20:])):
        for cells in [("text", "label"), *((row["text"], row["label"]) for row in rows)]:
            sheet.append(cells)
    book.save(folder / "two.xlsx")
    return folder


@pytest.mark.parametrize(("key", "case"), list(all_cases()))
def test_a_setting_is_honoured_or_refused(key, case, tiny_model, files, monkeypatch):
    monkeypatch.chdir(files)
    folders = {"tiny": tiny_model("bert"), "tiny gpt2": tiny_model("gpt2", max_position_embeddings=1024)}
    family = FAMILIES.get(case.recipe, "llama")
    model = SCRATCH if case.recipe in FROM_SCRATCH else {"model.name": tiny_model(family, chat=family == "llama")}
    few = {"data.limit": 12, "data.eval_limit": 3} if case.data is None else {}
    beside = {name: value for name, value in (model | few | case.beside).items() if value is not None}
    value = folders.get(case.value, case.value) if isinstance(case.value, str) else case.value
    setting = {f"{key}.{name}": each for name, each in value.items()} if isinstance(value, dict) else {key: value}

    def plan(more):
        file, settings = open_recipe(case.recipe), {"use_cpu": True, "bf16": False} | beside | more
        given = [case.data if case.scored == name else None for name in ("eval_data", "test_data")]
        return Planner(RunRequest(file, settings, case.data, *given)).plan()

    if case.what == "refused":
        with pytest.raises(UserError, match=key):
            plan(setting)
    elif case.what == "not a generator":
        with pytest.raises(UserError, match="is no ELECTRA generator"):
            observe(plan(setting), "weights")
    elif case.what == "missing":
        with pytest.raises(UserError, match=value):
            plan(setting)
    elif case.what == "model":
        assert plan(setting).recipe.model.name == value
    elif case.what == "beta":
        found = plan(setting)
        assert found.task.loss(model_for(found)).beta == value
    elif key in ("data.skip_bad_lines", "data.max_dropped", "data.labels", "data.partly_labelled", "objective.fields"):
        with pytest.raises(UserError, match=key):  # The error without it names it as the fix.
            plan({})
        assert len(plan(setting).train) > 10
    else:
        assert observe(plan(setting), case.what) != observe(plan({}), case.what)


def test_the_size_that_a_user_gives_overrules_the_recipes_limit(tiny_model):
    file, settings = open_recipe("poetry"), {"model.name": tiny_model("llama"), "data.eval_size": 20}
    assert file.recipe.data.eval_limit < 20
    assert len(Planner(RunRequest(file, settings)).plan().scored) == 20
