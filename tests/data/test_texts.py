import textwrap

import pytest

from hfrecipes.data import plain
from hfrecipes.data.records import Reading
from hfrecipes.data.table import read_table
from hfrecipes.errors import UserError
from tests.data.specs import DOCUMENTS, KEYWORDS, POEMS, SONGS, read

SEA = "The sea is wide,\n  the sky is low;\n\nI wait outside\n  for winds to blow."
MOON = "The moon is up,\nthe day is done."


@pytest.mark.parametrize("held_in_memory", [1000, 5])
def test_a_document_is_kept_byte_for_byte_but_for_bom_and_line_ends(save, monkeypatch, held_in_memory):
    monkeypatch.setattr(plain, "LONG_TEXT_CHARACTERS", held_in_memory)
    text = " \n = Title = \n\n\ttext,label\u00a0春\x0c\u2028 \n\n"
    assert read(save("a.raw", text), DOCUMENTS) == [(text,)]
    assert read(save("b.txt", text.replace("\n", "\r\n"), "utf-8-sig"), DOCUMENTS) == [(text,)]


def test_each_line_is_a_text(save):
    lines = ["Words, and more words", "The dog runs, jumps and barks.", "text", "A cat sleeps"]
    assert read(save("t.txt", "\n".join(lines) + "\n\n"), KEYWORDS) == [(line,) for line in lines]


def test_each_hard_wrapped_paragraph_is_a_text(save):
    paragraphs = [" ".join([f"The {animal} went down to the river and"] * 6) + " drank." for animal in ("fox", "crow")]
    path = save("t.txt", "\n\n".join(textwrap.fill(paragraph, 70) for paragraph in paragraphs))
    assert read(path, KEYWORDS) == [(paragraph,) for paragraph in paragraphs]
    assert len(read(path, KEYWORDS, cut_at="lines")) == 8


def test_a_text_file_is_tried_as_a_table_first(save):
    rows = "dog, run\tA dog runs.\ncat, nap\tA cat naps.\n"
    expected = [(["dog", "run"], "A dog runs."), (["cat", "nap"], "A cat naps.")]
    assert read(save("a.txt", "keywords\ttext\n" + rows), KEYWORDS) == expected
    with pytest.raises(UserError, match=r"no header(?s:.*)data.columns.keywords=1 data.columns.text=2"):
        read(save("b.txt", rows), KEYWORDS)
    assert read(save("b.txt", rows), KEYWORDS, names={"keywords": 1, "text": 2}) == expected


def test_a_markdown_table_is_a_table(save):
    path = save("t.md", "| keywords | text |\n|---|:--|\n| dog, run | A dog runs. |\n")
    assert read(path, KEYWORDS) == [(["dog", "run"], "A dog runs.")]


def test_lines_with_bars_are_a_table_unless_declared_texts(save):
    path = save("t.txt", "dog, run | A dog runs.\n" * 5)
    with pytest.raises(UserError, match="no header"):
        read(path, KEYWORDS)
    assert read(path, KEYWORDS, cut_at="lines") == [("dog, run | A dog runs.",)] * 5


def test_in_a_folder_a_file_is_a_poem_titled_by_its_name(save):
    folder = save("poems/The Sea.txt", f"\n{SEA}\n".replace("\n", "\r\n")).parent
    save("poems/night/Moon.md", "  " + MOON)
    assert read(folder, POEMS) == [(SEA, "The Sea"), ("  " + MOON, "Moon")]


@pytest.mark.parametrize(
    ("content", "titles"),
    [
        (f"The Sea\n\n{SEA}\n\nMoon\n\n{MOON}", ["The Sea", "Moon"]),
        (f"MY POEMS\n\nby Me\n\n\nI.\n\n{SEA}\n\n\nII.\n\n{MOON}\n\nTHE END", ["I.", "II."]),
        (f"# The Sea\n{SEA}\n## Moon\n{MOON}", ["The Sea", "Moon"]),
        (f"The Sea at Night\n{SEA}\n\nMoon\n{MOON}", ["The Sea at Night", "Moon"]),
        (f"THE SEA\n{SEA}\n\nMOON\n{MOON}", ["THE SEA", "MOON"]),
        (f"The Sea\n=======\n{SEA}\n\nMoon\n----\n\n{MOON}", ["The Sea", "Moon"]),
        (f"{SEA}\n\n* * *\n\nMoon\n\n{MOON}", [None, "Moon"]),
    ],
)
def test_one_file_is_cut_at_titles_and_keeps_stanzas_and_indents(save, content, titles):
    assert read(save("t.txt", content), POEMS) == list(zip([SEA, MOON], titles, strict=True))


def test_without_titles_a_file_is_cut_at_rules_or_else_blank_lines(save):
    assert read(save("a.txt", f"{SEA}\n---\n{MOON}\n"), POEMS) == [(SEA,), (MOON,)]
    assert read(save("b.txt", f"{SEA}\n\n\n{MOON}\n\n\n{SEA}"), POEMS) == [(SEA,), (MOON,), (SEA,)]
    assert read(save("c.txt", f"{SEA}\n\n{MOON}\n"), POEMS) == [(poem,) for poem in [*SEA.split("\n\n"), MOON]]


def test_a_chinese_title_is_the_line_without_a_mark(save):
    poems = [("床前明月光，\n疑是地上霜。", "静夜思"), ("春眠不觉晓，\n处处闻啼鸟。", "春晓")]
    assert read(save("t.txt", "\n\n".join(f"{title}\n{text}" for text, title in poems)), POEMS) == poems


def test_a_one_line_stanza_is_not_a_title(save):
    poem = f"{MOON}\n\nAnd so to bed.\n\n{MOON}"
    assert read(save("t.txt", f"One\n\n{poem}\n\nTwo\n\n{SEA}"), POEMS) == [(poem, "One"), (SEA, "Two")]


def test_a_last_line_that_stands_alone_is_not_lost(save):
    poem = f"{MOON}\n\nand then the dark"
    assert read(save("t.txt", f"One\n\n{poem}\n\nTwo\n\n{SEA}"), POEMS) == [(poem, "One"), (SEA, "Two")]


def test_lines_and_text_stand_in_for_each_other():
    assert read([{"lines": SEA.split("\n")}], POEMS) == [(SEA,)]
    assert read([{"title": "令", "text": "春风到，花枝俏。\n山水香。"}], SONGS) == [
        (["春风到，花枝俏。", "山水香。"], "令")
    ]


def test_song_records_are_read_and_a_bad_one_is_named(save):
    record = "甲<s1>卜算子<s2>春风到，</s>花枝俏。\n"
    assert read(save("a.txt", record, "gb18030"), SONGS) == [(["春风到，", "花枝俏。"], "卜算子")]
    with pytest.raises(UserError, match="line 2 does not parse"):
        read(save("b.txt", record + "明月光。\n"), SONGS)


def test_a_folder_gives_its_documents_and_names_what_it_skips(save, caplog):
    for name in ("10.txt", "9.txt", "more/a.md", ".DS_Store", "._9.txt", ".git/b.txt", "c.docx", "d.rtf"):
        path = save(f"texts/{name}", name)
    table = read_table(path.parent, DOCUMENTS)
    assert list(table.rows["text"]) == list(table.rows["_place"]) == ["9.txt", "10.txt", "more/a.md"]
    assert table.name == "texts"
    assert caplog.messages[:-1] == ["texts: skipped 2 files: c.docx, d.rtf."]
    assert read(f"{path.parent}/**/*.md", DOCUMENTS) == [("more/a.md",)]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("data/trian.csv", "no such file or folder. Did you mean data/train.csv"),
        ("dta/train.csv", "no such file"),
        ("data/train", "Did you mean data/train.csv"),
        ("data/*.txt", "No file matches"),
        ("squad", "owner/name"),
    ],
)
def test_a_mistyped_path_is_not_taken_for_a_hub_id(save, tmp_path, monkeypatch, source, message):
    save("data/train.csv", "text\na\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr("hfrecipes.data.hub.read_hub")
    with pytest.raises(UserError, match=message):
        read(source, DOCUMENTS)


def test_a_file_with_a_text_on_each_line_is_cut_where_the_recipe_says_so(save, caplog):
    reviews = [f"Review {number} says that the kettle is {'very ' * (number % 5)}good." for number in range(12)]
    path = save("reviews.txt", "\n".join(reviews))
    assert (
        read(path, DOCUMENTS, cut_at="auto") == read(path, DOCUMENTS, cut_at="lines") == [(each,) for each in reviews]
    )
    assert len(read(path, DOCUMENTS)) == 1 and "set data.cut_at=lines" in caplog.text
    assert len(read(save("book.txt", "\n\n".join(reviews)), DOCUMENTS, cut_at="auto")) == 1


def test_a_folders_test_split_is_not_trained_on(save, tmp_path):
    for name in ("train-0", "train-1", "test-0", "dev-0", "blood test"):
        save(f"set/{name}.txt", name)

    def texts(**rules):
        return list(read_table(tmp_path / "set", DOCUMENTS, reading=Reading(**rules)).rows["text"])

    assert texts() == ["blood test", "train-0", "train-1"]
    assert texts(splits=("test", "dev")) == ["blood test", "test-0"]
    assert len(texts(version=4)) == 5


def gutenberg(body):
    header = "An eBook of verses\n\n*** START OF THE PROJECT GUTENBERG EBOOK VERSES ***\n"
    return f"{header}{body}*** END OF THE PROJECT GUTENBERG EBOOK VERSES ***\n\nSome terms of use,\nand more terms.\n"


@pytest.mark.parametrize("held_in_memory", [1000, 5])
def test_a_book_is_read_without_its_header_and_licence(save, monkeypatch, caplog, held_in_memory):
    monkeypatch.setattr(plain, "LONG_TEXT_CHARACTERS", held_in_memory)
    path = save("book.txt", gutenberg(f"{MOON}\n").replace("\n", "\r\n"))
    assert read(path, DOCUMENTS) == [(f"{MOON}\n",)]
    assert "are left out (lines 1 to 3, 6 to 9)" in caplog.text
    assert read(path, KEYWORDS, cut_at="lines") == [(line,) for line in MOON.split("\n")]
    assert list(read_table(path, DOCUMENTS, reading=Reading(version=4)).rows["text"]) == [gutenberg(f"{MOON}\n")]


def test_every_book_of_a_joined_file_is_read(save):
    night = "The night is long,\nand so is my song."
    path = save("books.txt", gutenberg(f"{MOON}\n") + gutenberg(f"{night}\n"))
    assert read(path, DOCUMENTS) == [(f"{MOON}\n{night}\n",)]
    assert list(read_table(path, POEMS).rows["text"]) == [MOON, night]
    assert list(read_table(path, POEMS, reading=Reading(version=4)).rows["text"]) == [MOON]


def test_a_long_text_after_a_licence_stays(save):
    own = "".join(f"My own line {number}\n\n" for number in range(300))
    ((text,),) = read(save("joined.txt", gutenberg(f"{MOON}\n") + own), DOCUMENTS)
    assert text.startswith(MOON)
    assert text.endswith(own)
