import random
from collections import Counter
from dataclasses import replace

import pyarrow as pa
import pytest

from hfrecipes.data.spec import Data
from hfrecipes.data.split import _text, limit_rows, split
from hfrecipes.data.table import read_table
from hfrecipes.errors import UserError
from tests.data.specs import DOCUMENTS, KEYWORDS, PAIRS

NUMBERED = [{"source": f"s{n}", "target": f"{n:03}", "shop": n % 10} for n in range(200)]
BOOK = "".join(f"Paragraph {n} opens.\nIt goes on for a while, {n} times. It ends.\n\n" for n in range(1000))


def sides(source, spec, column, seed=0, **settings):
    spec = replace(spec, **settings)
    return [list(side.rows[column]) for side in split(read_table(source, spec), spec, seed)]


def test_the_split_is_seeded_whole_and_in_file_order():
    train, held_out = sides(NUMBERED, PAIRS, "target")
    assert (len(train), len(held_out)) == (180, 20)
    assert sorted(train + held_out) == [row["target"] for row in NUMBERED]
    assert (train, held_out) == (sorted(train), sorted(held_out))
    assert sides(NUMBERED, PAIRS, "target")[1] == held_out != sides(NUMBERED, PAIRS, "target", seed=1)[1]
    assert sides(NUMBERED[::-1], PAIRS, "target")[1] == held_out[::-1]


def test_a_keyword_set_stays_on_one_side_whatever_its_order_and_case():
    rows = [{"keywords": [f"a{n}", "b"], "text": str(n)} for n in range(50)]
    rows += [{"keywords": f"B,  A{n} ", "text": str(n)} for n in range(50)]
    train, held_out = sides(rows, KEYWORDS, "text")
    assert len(held_out) == 10
    assert not set(train) & set(held_out)


def test_group_by_keeps_equal_values_together():
    held_out = sides(NUMBERED, PAIRS, "target", group_by="shop")[1]
    assert len(held_out) == 20
    assert len({target[-1] for target in held_out}) == 1


def test_rows_over_the_evaluation_limit_are_trained_on():
    assert [len(side) for side in sides(NUMBERED, PAIRS, "target", eval_size=50, eval_limit=7)] == [193, 7]


def test_a_limit_is_a_random_subset_and_leaves_the_held_out_rows_alone():
    train, held_out = sides(NUMBERED, PAIRS, "target")
    few, same = sides(NUMBERED, PAIRS, "target", limit=30)
    assert same == held_out
    assert len(few) == 30 and few == sorted(few) and few != train[:30]
    assert set(few) < set(sides(NUMBERED, PAIRS, "target", limit=60)[0]) < set(train)


def test_limit_rows_can_keep_whole_groups():
    table = read_table(NUMBERED, replace(PAIRS, group_by="shop"))
    assert len(limit_rows(table, 50, 0, whole_groups=True).rows) == 40
    assert len(limit_rows(table, 50, 0, whole_groups=False).rows) == 50
    assert limit_rows(table, None, 0, whole_groups=True) is table
    assert limit_rows(table, 50, 0, whole_groups=True).fingerprint != table.fingerprint


@pytest.mark.parametrize(
    ("text", "ending"),
    [
        (BOOK, "\n\n"),
        (BOOK.replace("\n\n", "\n"), "\n"),
        (BOOK.replace("\n", " "), (". ", ".  ")),
        ("春风到，花枝俏。" * 500, "。"),
        ("word " * 500, " "),
        ("春" * 1001, "春"),
    ],
    ids=["paragraphs", "lines", "sentences", "chinese", "words", "no breaks"],
)
def test_one_document_gives_its_tail_and_loses_no_byte(save, text, ending):
    [train], [tail] = sides(save("t.txt", text), DOCUMENTS, "text")
    assert train + tail == text
    assert train.endswith(ending)
    assert len(tail) == pytest.approx(len(text) / 10, rel=0.05)


@pytest.mark.parametrize("seed", range(30))
def test_any_document_is_cut_into_pieces_that_join_up(monkeypatch, seed):
    monkeypatch.setattr("hfrecipes.data.split.TRAINING_PIECE_BYTES", 50)
    rng = random.Random(seed)
    text = "".join(rng.choices(["word", "春", "😀", " ", "\n", "\n\n", ". "], k=rng.randint(60, 600))) + "end"
    train, [tail] = sides([{"text": text}], DOCUMENTS, "text", eval_size=rng.uniform(0.01, 0.9))
    assert "".join(train) + tail == text
    assert all(0 < len(piece.encode()) <= 75 for piece in train)


def test_a_document_is_cut_where_it_lies_and_not_copied():
    table = read_table([{"text": "A note."}, {"text": BOOK}], DOCUMENTS)
    stored = table.rows.data.column("text").chunk(0).buffers()[2]
    assert pa.py_buffer(_text(table, 1)).address == stored.address + len("A note.")


def test_among_a_few_documents_the_longest_gives_its_tail():
    train, [tail] = sides([{"text": BOOK}, {"text": "A note."}], DOCUMENTS, "text")
    assert train == [BOOK.removesuffix(tail), "A note."]


def test_enough_documents_are_held_out_whole():
    texts = [f"{n} {BOOK[:500]}" for n in range(10)]
    train, held_out = sides([{"text": text} for text in texts], DOCUMENTS, "text")
    assert len(held_out) == 1
    assert sorted(train + held_out) == texts


def test_in_one_document_limits_count_passages(save):
    path = save("t.txt", BOOK)
    train, [tail] = sides(path, DOCUMENTS, "text", limit=5, eval_limit=1)
    assert [len(passage) for passage in [*train, tail]] == pytest.approx([2000] * 6, abs=100)
    starts = [BOOK.index(passage) for passage in [*train, tail]]
    assert starts == sorted(set(starts))
    [head] = limit_rows(read_table(path, DOCUMENTS), 3, 0, whole_groups=True).rows["text"]
    assert BOOK.startswith(head)
    assert len(head) == pytest.approx(6000, abs=100)


@pytest.mark.parametrize(
    ("rows", "spec", "message"),
    [
        (NUMBERED[:1], PAIRS, "only 1 row.*--eval-data"),
        (NUMBERED[::10], replace(PAIRS, group_by="shop"), "all have the same shop"),
        (NUMBERED, replace(PAIRS, eval_size=200), "leaves none of the 200 rows"),
        ([{"text": "Hello."}], DOCUMENTS, "only 6 bytes"),
        ([{"text": BOOK}], replace(DOCUMENTS, eval_size=100), "too short to hold out 100 passages"),
    ],
)
def test_data_too_small_to_split_is_refused(rows, spec, message):
    with pytest.raises(UserError, match=message):
        split(read_table(rows, spec), spec, 0)


@pytest.mark.parametrize("seed", range(5))
def test_rare_labels_get_their_share_of_both_sides(seed):
    sizes = {"common": 300, "twenty": 20, "ten": 10, "five": 5, "two": 2, "one": 1}
    labels = [label for label, size in sizes.items() for _ in range(size)]
    spec = Data(columns={"text": str, "label": str})
    table = read_table([{"text": f"row {at}", "label": label} for at, label in enumerate(labels)], spec)
    held_out = Counter(split(table, spec, seed, labels)[1].rows["label"])
    assert [held_out[label] for label in sizes] == [30, 2, 1, 1, 0, 0]
