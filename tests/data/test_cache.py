import os
import time
from pathlib import Path

from hfrecipes.data import store
from hfrecipes.data.table import read_table
from tests.data.specs import DOCUMENTS, PAIRS, read


def test_a_second_reading_reuses_the_rows_and_repeats_the_notices(save, caplog, monkeypatch):
    path = save("t.csv", "prompt,target\na,b\nc,d\ne,\n")
    first = read_table(path, PAIRS)
    notices = caplog.messages
    caplog.clear()
    monkeypatch.delattr(store, "write")
    second = read_table(path, PAIRS)
    assert second.rows.to_list() == first.rows.to_list()
    assert (second.read, second.dropped, second.fingerprint) == (3, {"target is empty": 1}, first.fingerprint)
    assert caplog.messages == notices != []


def test_an_edit_is_seen_even_with_the_same_size_and_time(save):
    path = save("t.txt", "old")
    before, stat = read_table(path, DOCUMENTS), path.stat()
    path.write_text("new")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = read_table(path, DOCUMENTS)
    assert list(after.rows["text"]) == ["new"]
    assert after.fingerprint != before.fingerprint


def test_another_setting_reads_again(save):
    path = save("t.csv", "source,target\na,b\n")
    assert read(path, PAIRS) == [("a", "b")]
    assert read(path, PAIRS, names={"source": "target", "target": "source"}) == [("b", "a")]


def test_a_damaged_entry_is_prepared_again(save):
    path = save("t.txt", "whole")
    Path(read_table(path, DOCUMENTS).rows.cache_files[0]["filename"]).write_bytes(b"")
    assert read(path, DOCUMENTS) == [("whole",)]


def test_an_entry_that_is_long_unused_is_removed(save):
    entry = Path(read_table(save("a.txt", "a"), DOCUMENTS).rows.cache_files[0]["filename"]).parent
    os.utime(entry, (0, time.time() - 31 * 86_400))
    read(save("b.txt", "b"), DOCUMENTS)
    assert not entry.exists()
    assert len(list(store.cache_folder().iterdir())) == 1
