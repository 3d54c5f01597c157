import csv
import gzip
import io
import json
import random
from dataclasses import replace

import datasets
import numpy as np
import openpyxl
import pandas as pd
import pytest

from hfrecipes.data import decoding
from hfrecipes.data.table import read_table
from hfrecipes.errors import UserError
from tests.data.specs import DOCUMENTS, KEYWORDS, LABELS, PAIRS, POEMS, read

ROWS = [("a café, please", 'He said "oui".'), ("two\nlines", "x; y"), ("007", "NA")]
DICTS = [{"source": source, "target": target} for source, target in ROWS]


def delimited(rows, separator=",", **options):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, **options).writerows(rows)
    return out.getvalue()


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


CLEAN = delimited([("source", "target"), *ROWS])
FORMS = {
    "clean.csv": CLEAN,
    "semicolons.csv": delimited([("source", "target"), *ROWS], ";"),
    "tabs.csv": delimited([("source", "target"), *ROWS], "\t"),
    "spreadsheet.tsv": delimited([("source", "target"), *ROWS], "\t"),
    "table.txt": delimited([("source", "target"), *ROWS], "\t"),
    "hint.csv": "sep=;\r\n" + delimited([("source", "target"), *ROWS], ";"),
    "titled.csv": "My export,\r\nMade on,2024-01-02\r\n,\r\n" + CLEAN + ",\r\n\r\n",
    "headers.csv": delimited([(" Source ", "TARGET"), *ROWS]),
    "usual.csv": delimited([("prompt", "completion"), *ROWS]),
    "index.csv": pd.DataFrame(DICTS).to_csv(),
    "fenced.csv": f"```csv\n{CLEAN}```\n",
    "rows.jsonl": json_lines(DICTS),
    "fenced.jsonl": f"```json\n{json_lines(DICTS)}```\n",
    "lines.json": json_lines(DICTS),
    "lines.txt": json_lines(DICTS),
    "list.json": json.dumps(DICTS, indent=1),
    "list.jsonl": json.dumps(DICTS),
    "wrapped.json": json.dumps({"version": 1, "data": DICTS}),
    "columns.json": json.dumps(pd.DataFrame(DICTS).to_dict("list")),
    "pandas.json": pd.DataFrame(DICTS).to_json(),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in DICTS),
    "cases.jsonl": json_lines([DICTS[0], {"Source": "two\r\nlines", "TARGET": "x; y"}, DICTS[2]]),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_every_way_of_saving_gives_the_same_rows(save, name, encoding):
    assert read(save(name, FORMS[name], encoding), PAIRS) == ROWS


def test_typed_sources_give_the_same_rows_and_fingerprint(save, tmp_path):
    dataset = datasets.Dataset.from_list(DICTS)
    dataset.to_parquet(tmp_path / "rows.parquet")
    datasets.DatasetDict(train=dataset, test=dataset.select([0])).save_to_disk(tmp_path / "saved")
    book = workbook(tmp_path / "book.xlsx", Notes=[["Read me"]], Rows=[["Export"], [], ["source", "target"], *ROWS])
    packed = save("rows.csv.gz", gzip.compress(CLEAN.encode()))
    sources = [DICTS, pd.DataFrame(DICTS), dataset, tmp_path / "rows.parquet", tmp_path / "saved", book, packed]
    assert [read(source, PAIRS) for source in sources] == [ROWS] * len(sources)
    tables = [read_table(source, PAIRS) for source in sources]
    assert len({table.fingerprint for table in tables}) == 1
    assert [(table.kind, table.name) for table in tables[2:4]] == [
        ("memory", "in-memory rows"),
        ("file", "rows.parquet"),
    ]


@pytest.mark.parametrize("seed", range(100))
def test_a_random_table_in_a_random_dialect_reads_back(save, seed):
    rng = random.Random(seed)
    pieces = [
        "cat",
        "NA",
        "007",
        "1e5",
        ",",
        ";",
        "\t",
        "|",
        '"',
        '""',
        "'",
        "\n",
        " ",
        "é",
        "春",
        "\\",
        "text",
        "\u2028",
    ]

    def cell():
        return "".join(rng.choices(pieces, k=rng.randint(1, 6))).strip() or "x"

    header = ["source", "target", *rng.sample(["id", "note", "when"], rng.randint(0, 3))]
    rng.shuffle(header)
    rows = [[cell() for _ in header] for _ in range(rng.randint(1, 12))]
    content = delimited(
        [["A title"]] * rng.randint(0, 2) + [[rng.choice([name, name.upper()]) for name in header], *rows],
        rng.choice(",;\t|"),
        quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        lineterminator=rng.choice(["\n", "\r\n"]),
    )
    path = save(rng.choice(["t.csv", "t.tsv", "t.txt"]), content, rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
    assert read(path, PAIRS) == [(row[header.index("source")], row[header.index("target")]) for row in rows]


@pytest.mark.parametrize("seed", range(30))
def test_a_random_unquoted_tsv_keeps_its_stray_quotes(save, seed):
    rng = random.Random(seed)
    cells = ['"opens', 'closes"', 'a "word" here', '"whole"', "plain, text", '"Hi," she said']
    rows = [('"first', "x")] + [tuple(rng.choices(cells, k=2)) for _ in range(rng.randint(1, 8))]
    assert read(save("t.tsv", "source\ttarget\n" + "".join(f"{a}\t{b}\n" for a, b in rows)), PAIRS) == rows


def test_quotes_can_be_declared_to_be_text(save):
    path = save("t.tsv", 'source\ttarget\n"Hello"\tx\n')
    assert read(path, PAIRS) == [("Hello", "x")]
    assert read(path, PAIRS, quoted=False) == [('"Hello"', "x")]


def test_texts_that_look_like_numbers_or_nothing_stay_texts(save):
    texts = ["NA", "null", "None", "007", "1e5", "nan", "2024-01-02"]
    assert read(save("t.csv", "text\n" + "\n".join(texts)), DOCUMENTS) == [(text,) for text in texts]


def test_a_field_may_change_type_from_row_to_row(save):
    values = ["1e5", '"a"', '["b", 2]', "2.50", "7", "true"]
    path = save("t.jsonl", "".join(f'{{"source": "s", "target": {value}}}\n' for value in values))
    assert [target for _, target in read(path, PAIRS)] == ["1e5", "a", "2.50", "7", "true"]


def test_one_column_keeps_its_commas(save):
    assert read(save("t.csv", 'text\nOne, two.\n"Three,\nfour."\n'), DOCUMENTS) == [("One, two.",), ("Three,\nfour.",)]


def test_a_stray_nul_is_not_taken_for_utf16(save, caplog):
    assert read(save("t.txt", "The sea\n\nis wide,\0\nand deep.\n"), DOCUMENTS) == [
        ("The sea\n\nis wide,\nand deep.\n",)
    ]
    assert "NUL" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "t.jsonl",
            '{"source": "a", "target": "b"}\n\n{"source": "a",\n',
            r"t.jsonl, line 3 .*\n.*skip_bad_lines=true",
        ),
        ("t.jsonl", '{"source": "\\ud83d", "target": "b"}\n', "line 1 .* broken character"),
        ("t.jsonl", '{"source": ' + "[" * 100_000 + "\n", "nested more than 64"),
        ("t.jsonl", '{"source": ' + "[" * 70 + "]" * 70 + ', "target": "b"}\n', "nested more than 64"),
        ("t.json", '[\n{"source": "a"\n"target": "b"}]', "line 3 is not valid JSON"),
        ("t.csv", "source,target\na,b\nc,d,e\n", "line 3 .* 3 cells where the table has 2"),
        ("t.csv", 'source,target\n"a, b",c\n"d,e\nf,g\n', "line 3 .* quote is never closed"),
        ("t.csv", "The dog runs.,Der Hund rennt.\nHi.,Hallo.\n", "no header(?s:.*)source=1 data.columns.target=2"),
        ("t.csv", "english,german\nHi.,Hallo.\n", "columns are: english, german.\n.*data.columns.source=NAME"),
        ("t.csv", "input,prompt,target\na,b,c\n", "any of the columns input, prompt.*data.columns.source=input"),
        ("t.csv", "source,source,target\na,b,c\n", "any of the columns"),
        ("t.csv", "source,target,\na, b,c,\n", "line 2 .* 3 cells where the table has 2"),
        ("t.csv", "source,target\n", "has no rows"),
        ("t.csv", "", "has no rows"),
        ("t.csv", b"source,target\n" + "é,é\n".encode() * 200_000 + b"\xff,x\n", "line 200002 is not valid"),
        ("t.csv", bytes(range(256)) * 4, "not a text file"),
        ("t.csv.gz", gzip.compress(CLEAN.encode())[:-12], "incomplete gzip"),
        ("t.xlsx", b"PK\x03\x04 cut short", "not a readable xlsx"),
        ("t.parquet", b"PAR1 cut short", "not a readable Parquet"),
        ("t.docx", b"PK", "Save it as plain text"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(save, name, content, message):
    with pytest.raises(UserError, match=message):
        read(save(name, content), PAIRS)


def test_size_limits_refuse_early(save, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_ROW_CHARACTERS", 100)
    monkeypatch.setattr(decoding, "FREE_EXPANSION_BYTES", 1000)
    with pytest.raises(UserError, match="line 2 is longer than 100 characters"):
        read(save("t.csv", "text\n" + "a" * 200), DOCUMENTS)
    with pytest.raises(UserError, match="expands to more than 200 times"):
        read(save("t.txt.gz", gzip.compress(b"a" * 3_000_000)), DOCUMENTS)


def test_every_row_is_used_or_dropped_under_a_reason(save, caplog):
    content = "text,label\na,1\n,\nb,\nc,2,3\ntext,label\nd,4\ne,5\nf,6\ng,7\nTotal,26\n"
    table = read_table(save("t.csv", content), replace(LABELS, skip_bad_lines=True))
    assert table.dropped == {"label is empty": 1, "does not parse": 1, "repeated header": 1, "row of totals": 1}
    assert table.read == 9
    assert list(table.rows["_place"]) == [f"t.csv, line {line}" for line in (2, 7, 8, 9, 10)]
    assert "label is empty (line 4)" in caplog.text


def test_dropping_most_rows_stops_the_run(save):
    path = save("t.csv", "source,target\na,b\nc,\nd,\n")
    with pytest.raises(UserError, match=r"2 of 3 rows .* target is empty \(line 3, line 4\)"):
        read(path, PAIRS)
    assert read(path, PAIRS, max_dropped=1) == [("a", "b")]


def test_columns_are_taken_by_name_or_position(save):
    assert read(save("a.csv", "en,de\nHi,Hallo\n"), PAIRS, names={"source": "DE", "target": "en"}) == [("Hallo", "Hi")]
    assert read(save("b.csv", "Hi,1\nBye,2\n"), PAIRS, names={"source": 2, "target": 1}) == [("1", "Hi"), ("2", "Bye")]
    with pytest.raises(UserError, match=r"no column 'fr' \(data.columns.source\)"):
        read(save("c.csv", "en,target\nHi,Hallo\n"), PAIRS, names={"source": "fr"})


def test_an_absent_optional_column_is_pointed_out(save, caplog):
    assert read(save("t.csv", "cues,text\ndog,A dog.\n"), KEYWORDS) == [("A dog.",)]
    assert "If it is one of cues, set data.columns.keywords=NAME" in caplog.text


def test_an_optional_key_may_first_appear_late():
    rows = [{"text": "a"}] * 3000 + [{"text": "b", "title": "B"}]
    assert read(rows, POEMS)[-2:] == [("a", None), ("b", "B")]


@pytest.mark.parametrize(
    ("cells", "settings", "expected"),
    [
        (["a, b；c、d，e;f", "stainless steel"], {}, [list("abcdef"), ["stainless steel"]]),
        (["bottle,1,000 ml,2,3"], {}, [["bottle", "1,000 ml", "2", "3"]]),
        (["dog frisbee", "cat"], {}, [["dog", "frisbee"], ["cat"]]),
        (["ice cream|cone"], {}, [["ice cream", "cone"]]),
        (["a, b / c"], {"list_separator": "/"}, [["a, b", "c"]]),
        (["['a, b', \"it's\"]", '["c"]', "['d e' 'f']"], {}, [["a, b", "it's"], ["c"], ["d e", "f"]]),
        ([np.array(["a b", " c "]), [7, ""], " , "], {}, [["a b", "c"], ["7"], None]),
    ],
)
def test_keywords_are_split(cells, settings, expected):
    rows = read([{"keywords": cell, "text": "t"} for cell in cells], KEYWORDS, **settings)
    assert [keywords for keywords, _ in rows] == expected


def test_labels_lose_case_spaces_and_decimal_commas(save):
    path = save("t.csv", "sentence;score\na;3,8\nb; Good\nc;GOOD \nd;４\n")
    assert [label for _, label in read(path, LABELS)] == ["3.8", "Good", "Good", "4"]


def test_class_numbers_become_their_names(tmp_path):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["bad", "good"]))
    dataset = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [1, 0, -1]}, features)
    dataset.to_parquet(tmp_path / "t.parquet")
    assert read(dataset, LABELS) == read(tmp_path / "t.parquet", LABELS) == [("a", "good"), ("b", "bad")]


def test_missing_values_of_a_frame_are_empty():
    frame = pd.DataFrame({"text": ["a", "b", "c"], "title": [pd.NA, float("nan"), "C"]})
    assert read(frame, POEMS) == [("a", None), ("b", None), ("c", "C")]


def test_the_sheet_is_asked_for_when_two_could_hold_the_data(tmp_path):
    path = workbook(tmp_path / "t.xlsx", A=[["text"], ["a"]], B=[["text"], [1.1 + 2.2], [3.0]])
    with pytest.raises(UserError, match=r"data\.sheet=A"):
        read(path, DOCUMENTS)
    assert read(path, DOCUMENTS, sheet="b") == [("3.3",), ("3",)]


def test_a_note_beside_a_sheets_table_breaks_nothing(tmp_path):
    path = workbook(tmp_path / "t.xlsx", A=[["source", "target"], ["a", "b", None, "check this"], ["c", "d"]])
    assert read(path, PAIRS) == [("a", "b"), ("c", "d")]


def test_a_prompt_is_filled_from_any_column():
    rows = [{"Product Name": "Mug {x}", "size": 2, "tags": "red;big", "text": "t"}]
    assert read(rows, KEYWORDS, prompt="{{{product name}}} {size}: {keywords}")[0][2] == "{Mug {x}} 2: red, big"
    for field in ("brand", "text.upper", "size:>9", "tags[0]"):
        with pytest.raises(UserError, match=r"in data\.prompt. Its columns are: Product Name, size"):
            read(rows, KEYWORDS, prompt=f"{{{field}}}")


@pytest.mark.parametrize(
    "setting",
    [
        {"limit": 0},
        {"eval_limit": 1.5},
        {"eval_size": 0},
        {"eval_size": 2.5},
        {"eval_size": float("nan")},
        {"max_dropped": 2},
        {"encoding": "base64"},
        {"separator": "::"},
        {"cut_at": "pages"},
        {"prompt": {"title": None}},
        {"skip_bad_lines": "maybe"},
    ],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(UserError, match=f"data.{next(iter(setting))}"):
        replace(PAIRS, **setting)
