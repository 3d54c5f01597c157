import json
from dataclasses import replace

import pytest

from hfrecipes.data.overlap import leaked_rows
from hfrecipes.data.table import read_table
from tests.data.specs import DOCUMENTS, KEYWORDS, LABELS, PAIRS, POEMS, SONGS, read


@pytest.mark.parametrize(
    ("name", "spec", "count"),
    [
        ("commongen/train.jsonl", KEYWORDS, 67_389),
        ("commongen/dev.jsonl", KEYWORDS, 4_018),
        ("e2e/devset.csv", KEYWORDS, 4_672),
        ("e2e/devset.csv", PAIRS, 4_672),
        ("songci/songci.jsonl", SONGS, 21_050),
        ("songnet/polish_tpl.txt", SONGS, 2),
        ("sonnets/sonnets.jsonl", POEMS, 154),
        ("limericks/limericks.jsonl", POEMS, 112),
        ("deepspeare/sonnet_train.txt", POEMS, 2_685),
        ("sst2/train.tsv", LABELS, 67_349),
        ("sst2/dev.tsv", LABELS, 872),
        ("rte/train.tsv", LABELS, 2_490),
        ("rte/dev.tsv", LABELS, 277),
        ("stsb/train.tsv", LABELS, 5_749),
        ("stsb/dev.tsv", LABELS, 1_500),
        ("chnsenticorp/train.tsv", LABELS, 9_600),
        ("chnsenticorp/dev.tsv", LABELS, 1_200),
        ("colours/xkcd.json", replace(PAIRS, names={"source": "color", "target": "hex"}), 954),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_published_files_give_their_published_row_counts(public, name, spec, count):
    table = read_table(public / name, spec)
    assert (table.read, len(table.rows)) == (count, count)


def test_wikitext_is_one_document_byte_for_byte(public):
    path = public / "wikitext-2-raw/wiki.test.raw"
    assert read(path, DOCUMENTS) == [(path.read_bytes().decode(),)]


@pytest.mark.parametrize(
    ("book", "poems", "extra"),
    [
        ("sonnets/sonnets.txt", "sonnets/sonnets.jsonl", 0),
        ("limericks/book_of_nonsense.txt", "limericks/limericks.jsonl", 1),  # The verse on the title page.
    ],
)
def test_a_book_is_cut_into_its_poems(public, book, poems, extra):
    expected = [json.loads(line)["lines"] for line in (public / poems).read_text("utf-8").splitlines()]
    found = [[line.strip() for line in text.split("\n")] for text, _ in read(public / book, POEMS)]
    assert found[extra:] == expected


def test_chnsenticorp_has_its_leaked_dev_rows(public):
    train, dev = (read_table(public / "chnsenticorp" / name, LABELS) for name in ("train.tsv", "dev.tsv"))
    exact = set(train.rows["text"])
    assert leaked_rows([train], dev, LABELS).sum() >= sum(text in exact for text in dev.rows["text"]) >= 338
    assert leaked_rows([train], dev, LABELS).sum() < 370
