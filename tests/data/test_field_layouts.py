"""Each layout gives the rows of its clean twin, and a refusal's advice works."""

import ast
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import openpyxl
import pytest

import hfrecipes.data
from hfrecipes import Recipe, UserError
from hfrecipes.data.inputs import read_inputs, row_from_cells
from hfrecipes.data.layouts import LAYOUTS
from hfrecipes.data.records import Reading
from hfrecipes.data.stream import RowStream
from hfrecipes.data.table import read_table
from hfrecipes.recipe.catalog import written_data
from hfrecipes.recipe.settings import apply_settings, parse_pairs
from hfrecipes.recipe.spec import ObjectiveSettings, Pretrained


def spec(recipe, settings=None):
    bare = Recipe(model=Pretrained(""), data=written_data(recipe), objective=ObjectiveSettings())
    return apply_settings(bare, settings or {}, {}).data


def rows_of(source, recipe, settings=None, version=5):
    rows = read_table(source, spec(recipe, settings), reading=Reading(version)).rows
    return [{name: cell for name, cell in row.items() if name != "_place" and cell != "null"} for row in rows]


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def saved(save, tmp_path):
    """A file, or a folder where the content is a dict of its files."""

    def write(name, content):
        for inner, text in content.items() if isinstance(content, dict) else [("", content)]:
            save(f"{name}/{inner}".rstrip("/"), text)
        return tmp_path / name

    return write


def turn(role, content):
    return {"role": role, "content": content}


def studio(data, *values, **annotation):
    cancelled = {"was_cancelled": True, "result": [{"value": {"choices": ["no"]}}]}
    own = {"result": [{"value": value} for value in values], **annotation}
    return {"id": 7, "data": data, "annotations": [own, cancelled]}


ONE = [{"text": "It is wet, sir", "label": "rain"}, {"text": "It blows", "label": "wind"}]
SEVERAL = [
    {"text": "Wet", "label": ["rain"]},
    {"text": "Wild", "label": ["rain", "wind"]},
    {"text": "Calm", "label": []},
]
TAGGED = [
    {"tokens": ["Ada", "King", "saw", "1", "story"], "tags": ["B-who", "I-who", "O", "O", "O"]},
    {"tokens": ["#", "Bath", "won"], "tags": ["O", "B-where", "O"]},
]
SPANS = [{"text": "Ada is in Bath", "spans": [[0, 3, "who"], [10, 14, "where"]]}, {"text": "Hi", "spans": []}]
SEARCH = [
    {"query": "When?", "passage": "Hours\nAt nine", "negatives": ["By bus"]},
    {"query": "When?", "passage": "Early", "negatives": ["By bus"]},
    {"query": "How?", "passage": "By bus"},
]
ASKED = [turn("user", "Hi"), turn("assistant", "Hello"), turn("user", "Is it Human: or not?")]
PREFER = [{"prompt": ASKED, "chosen": "Yes", "rejected": "No"}]
SPOKEN = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Is it Human: or not?\n\nAssistant:"


def columns(pattern, between="\n"):
    """`TAGGED` with a word a line."""
    sentences = (
        "".join(
            pattern.format(word=word, tag=tag, at=at, id=number, first=f"Sentence: {number}" * (at == 1)) + "\n"
            for at, (word, tag) in enumerate(zip(*row.values(), strict=True), 1)
        )
        for number, row in enumerate(TAGGED)
    )
    return between.join(sentences)


def word(number, form, part):
    return "\t".join([number, form, form.lower(), part, "x", "_", "0", "dep", "_", "_"]) + "\n"


# fmt: off
TWINS = [
    ("a folder for each class", "classify", "set", {"rain/1.txt": "It is wet, sir\n", "wind/1.txt": "It blows"}, ONE),
    ("a folder for each class", "classify", "set",
     {"train/rain/7": "It is wet, sir", "train/wind/8": "It blows", "test/rain/a.txt": "No", "train/urls.txt": "x"},
     ONE),
    ("fastText", "classify", "a.txt", "__label__rain It is wet, sir\n__label__wind It blows\n", ONE),
    ("a sheet from audit", "classify", "a.csv",
     'text,label,suggested,label_next\n"It is wet, sir",rain,wind,1\nIt blows,wind,rain,\n', ONE),
    ("spaCy's pairs", "classify", "a.json",
     json.dumps([[row["text"], {"cats": {"rain": row["label"] == "rain", "wind": row["label"] == "wind"}}]
                 for row in ONE]), ONE),
    ("Label Studio", "classify", "a.json",
     json.dumps([studio({"note": row["text"]}, {"choices": [row["label"]]}) for row in ONE]), ONE),
    ("a subject and a body", "classify", "a.csv", "id,Subject,Body,label\n1,Wet,Very,rain\n2,,Gusts,wind\n3,Hm,Hm!,a\n",
     [{"text": "Wet\nVery", "label": "rain"}, {"text": "Gusts", "label": "wind"}, {"text": "Hm!", "label": "a"}]),
    ("repeated label columns", "classify", "a.csv", "Summary,Labels,Labels\nWet,,rain\nWild,wind,rain\nCalm,,\n",
     SEVERAL),
    ("a score for each label", "classify", "a.jsonl",
     lines(*({"text": row["text"], "cats": {name: float(name in row["label"]) for name in ("rain", "wind")}}
             for row in SEVERAL)), SEVERAL),
    ("labels by position", "classify", "a.csv", 'text,labels\nWet,"[1, 0]"\nWild,[1. 1.]\nCalm,"[0,0]"\n', SEVERAL,
     {"data.labels": "rain,wind"}),
    ("labels by position", "classify", "a.jsonl", lines({"text": "Wet", "labels": [0, 1, 1]}),
     [{"text": "Wet", "label": [1, 2]}]),
    ("Prodigy's choices", "classify", "a.jsonl",
     lines(*({"text": row["text"], "accept": row["label"], "answer": "accept"} for row in SEVERAL)), SEVERAL),
    ("a column for each label", "classify", "a.csv", "text,rain,wind\nWet,1,0\nWild,1,1\nCalm,0,0\n", SEVERAL),
    ("several labels", "classify", "a.csv", "text,label\nWet,rain\nWild,wind#rain\nCalm,\n", SEVERAL),
    ("marked rows", "classify", "a.jsonl",
     lines(*(row | {"answer": answer} for row in ONE for answer in ("reject", "accept", "ignore"))), ONE),
    ("marked rows", "classify", "a.csv",
     'text,label,answer\n"It is wet, sir",rain,Accept.\nNo,rain,reject\nHm,rain,unsure\nIt blows,wind,accept\n', ONE),
    ("marked rows", "text2text", "a.csv", "question,answer,label\nWhen?,At nine,1\nWhen?,By bus,0\n",
     [{"source": "When?", "target": "At nine"}]),
    ("CoNLL", "tag", "a.tsv", "#\tpage\t[2020]\n" + columns("{at}\t{word}\t{tag}\tO"), TAGGED),
    ("CoNLL", "tag", "a.txt", columns("{tag} {word}"), TAGGED),
    ("CoNLL", "tag", "a.conll", columns("{word} NN I-NP {tag}"), TAGGED),
    ("CoNLL", "tag", "a.tsv", "TOKEN\tNE\tNOTE\n" + columns("{word}\t{tag}\t_"), TAGGED),
    ("CoNLL", "tag", "a.conll", columns("{word} B-x {tag}"), TAGGED, {"data.columns.spans": "3"}),
    ("CoNLL", "tag", "a.conllu",
     "# newdoc\n# text = Du vin\n" + word("1-2", "Du", "_") + word("1", "De", "ADP") + word("2", "le", "X")
     + word("2.1", "est", "AUX") + word("3", "vin", "X"),
     [{"tokens": ["De", "le", "vin"], "tags": ["B-ADP", "B-X", "B-X"]}]),
    ("a word a row", "tag", "a.csv", "sentence_id,words,labels\n" + columns("{id},{word},{tag}", ""), TAGGED),
    ("a word a row", "tag", "a.tsv", "Sentence #\tWord\tPOS\tTag\n" + columns("{first}\t{word}\tN\t{tag}", ""), TAGGED),
    ("a word a row", "tag", "a.csv", "id, word, tag\n" + columns("{id}, {word}, {tag}", ""), TAGGED),
    ("tokens with tags", "tag", "a.jsonl",
     lines(*(row | {"tags": [["O", "B-who", "I-who", "B-where"].index(tag) for tag in row["tags"]]} for row in TAGGED)),
     TAGGED, {"data.labels": "O,B-who,I-who,B-where"}),
    ("spaCy's pairs", "tag", "a.json", json.dumps([[row["text"], {"entities": row["spans"]}] for row in SPANS]), SPANS),
    ("spaCy's pairs", "tag", "a.json",
     json.dumps({"classes": ["who"], "annotations": [[row["text"], {"entities": row["spans"]}] for row in SPANS]}),
     SPANS),
    ("Label Studio", "tag", "a.json",
     json.dumps([studio({"text": row["text"], "shop": 1},
                        *({"start": start, "end": end, "labels": [label]} for start, end, label in row["spans"]))
                 for row in SPANS] + [{"data": {"text": "Not done"}, "annotations": []},
                                      studio({"text": "Wrong"}, last_action="rejected")]), SPANS),
    ("offsets", "tag", "a.jsonl",
     lines(*(row | {"tokens": [{"text": "Ada", "id": 0}], "answer": "accept"} for row in SPANS),
           {"text": "No", "answer": "reject"}), SPANS),
    ("extracted fields", "tag", "a.jsonl",
     lines({"text": "Ada is in Bath", "fields": {"where": ["bath"], "who": "Ada", "when": "noon", "vip": True}},
           {"text": "Hi", "fields": {}}), SPANS),
    ("extracted fields", "tag", "a.jsonl", lines({"text": "At 4 pm for 14, no, 4", "fields": {"n": 4, "at": "4 pm"}}),
     [{"text": "At 4 pm for 14, no, 4", "spans": [[3, 7, "at"], [20, 21, "n"]]}]),
    ("pairs marked as matches", "embed", "a.csv",
     'Question,Sentence,Label\nWhen?,"Hours\nAt nine",1\nWhen?,By bus,0E+00\nWho?,Early,0\nWhen?,Early,1\n'
     "How?,By bus,1\n", SEARCH),
    ("lists of passages", "embed", "a.jsonl",
     lines({"query": "When?", "pos": ["Hours\nAt nine", "Early"], "neg": ["By bus"]},
           {"query": "How?", "pos": ["By bus"], "neg": []}), SEARCH),
    ("lists of passages", "embed", "a.json",
     json.dumps([{"question": "When?", "answers": ["nine"], "negative_ctxs": [],
                  "positive_ctxs": [{"title": "Hours", "text": "At nine"}, {"title": "", "text": "Early"}],
                  "hard_negative_ctxs": [{"text": "By bus", "score": 3}]},
                 {"question": "How?", "positive_ctxs": [{"text": "By bus"}]}, {"question": "Who?"}]), SEARCH),
    ("BEIR", "embed", "set",
     {"corpus.jsonl": lines({"_id": 1, "title": "Hours", "text": "At nine"}, {"_id": 2, "text": "Early"},
                            {"_id": 3, "title": "", "text": "By bus"}),
      "queries.jsonl": lines({"_id": "a", "text": "When?"}, {"_id": "b", "text": "How?"}),
      "qrels/train.tsv": "query-id\tcorpus-id\tscore\na\t1\t2\na\t2\t1\na\t3\t0\nb\t3\t1\nb\t9\t1\n",
      "qrels/test.tsv": "query-id\tcorpus-id\tscore\nb\t1\t1\n"}, SEARCH),
    ("OpenAI's preferences", "prefer", "a.jsonl",
     2 * lines({"input": {"messages": ASKED, "tools": []}, "preferred_output": [turn("assistant", "Yes")],
                "non_preferred_output": [turn("assistant", "No")]}), 2 * PREFER),
    ("transcripts", "prefer", "a.jsonl", lines({"chosen": f"{SPOKEN} Yes", "rejected": f"{SPOKEN} No"}), PREFER),
    ("transcripts", "prefer", "a.jsonl", lines({"prompt": SPOKEN, "chosen": " Yes", "rejected": " No"}), PREFER),
    ("transcripts", "chat", "a.jsonl", 2 * lines({"text": f"{SPOKEN} Yes"}),
     2 * [{"messages": [*ASKED, turn("assistant", "Yes")]}]),
    ("turns", "chat", "a.jsonl", lines({"conversations": [{"from": "human", "value": "Hi"}, ASKED[1]]}),
     [{"messages": ASKED[:2]}]),
    ("a prompt and its reply", "chat", "a.csv", "prompt,completion\nHi,Hello\n", [{"messages": ASKED[:2]}]),
]
# fmt: on


@pytest.mark.parametrize("case", TWINS, ids=lambda case: case[0])
def test_a_layout_gives_the_rows_of_its_twin_and_says_its_name(case, saved, caplog):
    layout, recipe, name, content, twin, *settings = case
    found = rows_of(saved(name, content), recipe, *settings)
    said = next(message for message in caplog.messages if "): reading " in message)
    assert layout in said and sum(message.startswith("As read") for message in caplog.messages) == 1
    assert found == rows_of(twin, recipe) and len(found) == len(twin)


def test_the_manual_and_the_twins_have_every_layout():
    manual = (Path(__file__).parents[2] / "docs/data.md").read_text("utf-8")
    section = manual.partition("\n## Layouts\n")[2].partition("\n## ")[0]
    listed = {name.lower() for name in re.findall(r"^\| ([^|]+?) \|", section, re.MULTILINE)} - {"layout"}
    assert listed == {layout.name.lower() for layout in LAYOUTS} == {case[0].lower() for case in TWINS}


def test_a_stream_reads_a_layout_as_a_table_does(saved):
    for _, recipe, name, content, twin, *_ in (case for case in TWINS if case[0] in ("BEIR", "a word a row")):
        [block] = RowStream(saved(name, content), spec(recipe)).blocks("seed")
        assert [row["_group"] for row in block.rows] == [row["_group"] for row in rows_of(twin, recipe)]


def test_a_stream_accounts_for_rejected_rows_as_a_table_does(save, caplog):
    path = save("a.jsonl", lines(*(ONE[0] | {"answer": answer} for answer in ("reject", "accept", "reject"))))
    assert len(RowStream(path, spec("classify")).head().rows) == 1
    assert "(answer is reject) (line 1, line 3)" in caplog.text


def test_a_run_shows_a_row_as_it_understood_it(caplog):
    rows_of(TAGGED, "tag")
    assert caplog.messages[-1].endswith("row 1 is text: Ada King saw 1 story | spans: Ada King (who)")


def test_inputs_are_joined_only_as_the_run_joined_its_rows():
    mail = {"subject": "Wet again", "body": "Very", "label": "rain"}
    chosen = read_table([mail], spec("classify")).chosen
    assert [each.row["text"] for each in read_inputs([mail], spec("classify", chosen))] == ["Wet again\nVery"]
    assert [each.row["text"] for each in read_inputs([mail], spec("classify"))] == ["Very"]
    assert row_from_cells({"text": "Typed"}, spec("classify", chosen))["text"] == "Typed"
    with pytest.raises(UserError, match=r"subject\+body"):
        row_from_cells({"body": "Very"}, spec("classify", chosen))
    assert read_table([mail], spec("classify", chosen)).fingerprint == read_table([mail], spec("classify")).fingerprint


def test_a_subject_that_is_a_category_is_not_joined():
    rows = [{"subject": "weather", "text": f"Day {day}", "label": "rain"} for day in range(4)]
    assert rows_of(rows, "classify")[0]["text"] == "Day 0"


def test_a_verdict_may_be_the_label():
    rows = [ONE[0] | {"answer": "accept"}, ONE[1] | {"answer": "reject"}]
    assert [row["label"] for row in rows_of(rows, "classify", {"data.columns.label": "answer"})] == ["accept", "reject"]


def test_a_stored_run_keeps_the_rows_that_it_had(save):
    mail = {"subject": "Wet again", "body": "Very", "labels": [0, 1, 0], "answer": "reject"}
    assert rows_of([mail], "classify", version=4) == [{"text": "Very", "label": '["0", "1"]', "_group": "very"}]
    assert rows_of(save("a.conll", columns("{at} {word} {tag}")), "tag", version=4)[1]["text"] == "1 2 3"
    assert rows_of([{"query": "a", "passage": ["b", "c"], "label": 0}], "embed", version=4)[0]["passage"] == "b, c"


@pytest.mark.parametrize(
    ("recipe", "row"),
    [
        ("classify", {"text": ["It", "blows"], "label": "wind"}),
        ("classify", {"text": "Hi", "label": {"choices": ["wind"]}}),
        ("classify", {"text": "Hi", "label": '[{"name": "wind"}]'}),
        ("causal_lm", {"text": {"en": "Hi"}}),
        ("keywords2text", {"keywords": [{"word": "hi"}], "text": "Hi"}),
        ("text2text", {"source": ["a", "b"], "target": "c"}),
        ("text2text", {"instruction": "Do", "input": {"a": 1}, "output": "c"}),
        ("chat", {"prompt": "Hi", "completion": {"a": 1}}),
        ("prefer", {"prompt": {"messages": ASKED}, "chosen": "a", "rejected": "b"}),
        ("embed", {"query": ["a", "b"], "passage": "c"}),
        ("tag", {"text": ["Ada", "left"], "spans": []}),
        ("tag", {"text": "Ada", "spans": [{"start": 0, "end": 3, "labels": ["who", "what"]}]}),
        ("extract", {"text": ["a", "b"], "fields": {}}),
    ],
)
def test_a_list_or_an_object_is_never_learned_as_one_text(recipe, row):
    with pytest.raises(UserError, match=r"not one text|is JSON|several labels"):
        rows_of([row], recipe)


@pytest.mark.parametrize(
    ("recipe", "name", "content", "message"),
    [
        (
            "tag",
            "a.csv",
            "words,tags\n" + "Ada,B-who\nleft,O\n" * 6,
            r"(?s)line 2 is text: Ada .*one word.*sentence_id",
        ),
        ("classify", "a.jsonl", lines({"text": "Hi", "label": {"a": {"b": 1}}}), r'(?s)line 1 .*\{"a".*JSON.*nearest'),
        ("embed", "a.csv", "query,passage,score\na,b,4.5\na,c,0.2\n", r"score grades each pair \(0.2, 4.5\)"),
        ("embed", "a.jsonl", 2 * lines({"query": "a", "hits": {"pos": ["b"]}}), r"hits\.\nThe nearest .* lists of"),
        ("tag", "a.csv", "id,word\n1,Ada\n1,left\n", "no column of tags"),
        ("tag", "a.conll", "1 Ada B-who O\n2 left O\n3 us O O\n", r'line 2 does not parse: "2 left O" is not 4 cells'),
        ("tag", "a.conll", "In the news\n\n" + columns("{word} {tag}"), 'line 1 does not parse: "In the news" has no'),
        ("tag", "a.conll", "Wort Klasse\n" + columns("{word} {tag}"), 'line 1 does not parse: "Wort Klasse" has no'),
        ("tag", "a.conll", columns("{word} NN I-NP {tag}") + "Made by some tool\n", '"Made by some tool" has no tag'),
    ],
)
def test_where_no_setting_helps_none_is_advised(recipe, name, content, message, save):
    with pytest.raises(UserError, match=message) as refusal:
        rows_of(save(name, content), recipe)
    assert "data.columns" not in str(refusal.value)


DAYS = [{"text": f"Day {day} was grey", "label": ["rain", "wind"][day % 2]} for day in range(12)]
NAMES = [{"tokens": [f"Ada{day}", "left"], "tags": ["B-who", "O"]} for day in range(12)]


def days(header, pattern):
    return header + "".join(pattern.format(at=at, **row) + "\n" for at, row in enumerate(DAYS))


def names(pattern):
    return "".join(pattern.format(f"Ada{day}", "B-who", 1) + pattern.format("left", "O", 2) + "\n" for day in range(12))


def labelled(*labels):
    return [{"text": f"Day {day}", "label": label} for day, label in enumerate(labels)]


# The last item has what only the user knows: the NAME of a column, and which of several offers is meant.
# fmt: off
ADVICE = [
    ("classify", "a.csv", days("note,kind\n", "{text},{label}"), {}, DAYS, {"text": "note", "label": "kind"}),
    ("classify", "a.csv", days("body,content,label\n", "{text},x,{label}"), {}, DAYS, {}),
    ("classify", "a.csv", days("", "{at},{label},{text}"), {}, DAYS, {}),
    ("classify", "a.csv", days("text,note,label\n", "{at},{text},{label}"), {}, DAYS, {"text": "note"}),
    ("classify", "a.csv", days("label,text\n", "{text},{label}"), {}, DAYS, {"text": "label", "label": "text"}),
    ("classify", "a.csv", days("text,label\n", "{text},{label}") + "a,b,c\n", {}, DAYS, {}),
    ("classify", "a.csv", days("text,label\n", "{text},{label}") + ",rain\n" * 13, {}, DAYS, {}),
    ("classify", "a.csv", b"text,label\nDay 0,F\xf6hn\n", {"data.encoding": "utf-8"}, labelled("Föhn"), {}),
    ("classify", "a.csv", "text,label\nDay 0,a\nDay 1,b\nDay 2,a/b\n", {}, labelled("a", "b", ["a", "b"]), {"take": 1}),
    ("classify", "a.csv", "text,label\nDay 0,a\nDay 1,b\nDay 2,a b\n", {}, labelled("a", "b", ["a", "b"]), {"take": 1}),
    ("classify", "a.csv", 'text,label\nDay 0,"1,200"\n', {}, labelled(1200), {"take": 0}),
    ("classify", "a.csv", 'text,label\nDay 0,"1,200"\n', {}, labelled([1, 200]), {"take": 3}),
    ("classify", "a.xlsx", {"first": DAYS, "second": DAYS[:2]}, {}, DAYS, {}),
    ("tag", "a.conll", names("{2} {0} {1}\n"), {"data.columns.text": "1"}, NAMES, {"text": "2"}),
    ("tag", "a.conll", names("{2} {0} {1}\n"), {"data.columns.tokens": "1"}, NAMES, {"text": "2"}),
    ("tag", "a.conll", names("{0} {1}\n"), {"data.columns.tokens": "2", "data.columns.spans": "1"}, NAMES,
     {"text": "1", "spans": "2"}),
    ("tag", "a.jsonl", lines(*({"w": row["tokens"], "t": row["tags"]} for row in NAMES)), {}, NAMES,
     {"text": "w", "spans": "t"}),
    ("tag", "a.jsonl", lines(*(row | {"tags": [1, 0]} for row in NAMES)), {}, NAMES, {"NAME": "who"}),
    ("embed", "a.csv", "left,right,label\nHow?,By bus,1\nHow?,Early,0\n", {},
     [{"query": "How?", "passage": "By bus", "negatives": ["Early"]}], {"query": "left", "passage": "right"}),
]
# fmt: on


def workbook(path, sheets):
    book = openpyxl.Workbook(write_only=True)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for cells in [rows[0], *(row.values() for row in rows)]:
            sheet.append(list(cells))
    book.save(path)
    return path


@pytest.mark.parametrize(("recipe", "name", "content", "settings", "twin", "known"), ADVICE)
def test_following_a_refusals_advice_gives_the_clean_rows(recipe, name, content, settings, twin, known, save, tmp_path):
    path = workbook(tmp_path / name, content) if isinstance(content, dict) else save(name, content)
    with pytest.raises(UserError) as refusal:
        rows_of(path, recipe, settings)
    words = re.findall(
        r"""data\.[\w.]+=(?:'[^']*'|[^\s)]*[^\s).,])""", str(refusal.value).replace("--labels ", "data.labels=")
    )
    advised = parse_pairs(shlex.split(words[known["take"]] if "take" in known else " ".join(words)))
    for key, value in advised.items():
        advised[key] = value.replace("NAME", known.get(key.rpartition(".")[2], known.get("NAME", "")))
    assert rows_of(path, recipe, settings | advised) == rows_of(twin, recipe)


def test_each_setting_that_the_readers_refusals_advise_is_followed_above():
    advised = set()
    for path in Path(hfrecipes.data.__file__).parent.rglob("*.py"):
        refusals = (node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Raise))
        if path.stem not in ("spec", "split"):
            advised |= {name for node in refusals for name in re.findall(r"data\.(\w+)[.\w{}]*=", ast.unparse(node))}
    assert advised <= {"columns", "encoding", "labels", "list_separator", "sheet", "skip_bad_lines"}


def test_a_missing_column_or_file_is_told_before_torch_is_imported(save, tmp_path):
    save("a.csv", "text,label\nHi,a\n")
    save("run.yaml", "data:\n  file: a.csv\n  group_by: shop\n")
    commands = [
        ["run", "classify", "--data", "a.csv", "data.columns.label=lable"],
        ["check", "tag", "--data", "a.cvs"],
        ["run", "classify", "--data", "a.csv", "--eval-data", "b.csv"],
        ["run", "classify", "--config", "run.yaml"],
    ]
    script = f"import sys; from hfrecipes.cli import main; print([main(each) for each in {commands}], set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("[2, 2, 2, 2]") and not re.search("'(torch|transformers|datasets)'", done.stdout)
    assert all(said in done.stderr for said in ("no column 'lable'", "mean a.csv", "b.csv: no such", "column 'shop'"))


@pytest.mark.parametrize(
    ("recipe", "table", "totals"),
    [
        ("embed", "query,passage,label\nWhen?,At nine.,1\nWhen?,In Rome.,0\nWhere?,In Rome.,1\n", "Total,,2\n"),
        ("classify", "text,late,lost\nNot here,1,0\nGone,1,1\nIt came,0,1\n", "Total,2,2\n"),
    ],
)
def test_a_row_of_totals_or_a_second_header_does_not_hide_a_layout(recipe, table, totals, saved):
    clean, (header, first, *others) = rows_of(saved("clean.csv", table), recipe), table.splitlines(keepends=True)
    assert rows_of(saved("summed.csv", table + totals), recipe) == clean
    assert rows_of(saved("joined.csv", "".join([header, first, header, *others])), recipe) == clean
