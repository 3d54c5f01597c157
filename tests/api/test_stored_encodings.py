"""Release e91596c took this Polish table for cp1252, and the fingerprint below is what its `run.json` then had."""

from dataclasses import replace

import pytest

from hfrecipes.api.request import gather_request
from hfrecipes.api.sources import read_source
from hfrecipes.api.stored_encodings import with_stored_encodings
from hfrecipes.runs.folder import DataRecord, RunRecord

TEXTS = ["Paczka nie dotarła, proszę o zwrot pieniędzy", "Zapomniałem hasła i nie mogę się zalogować"]
FINGERPRINT = "175ac16297ac5239d75cbdf104be4393"


@pytest.mark.parametrize(("is_edited", "word"), [(False, "dotar³a"), (True, "dotarła")])
def test_a_stored_run_goes_on_with_the_text_that_it_began_with(is_edited, word, tmp_path):
    lines = [f"{text} {n} {'the dog and the ball ' * 8};{'ab'[n % 2]}\r\n" for n, text in enumerate(TEXTS * 10)]
    path = tmp_path / "pl.csv"
    path.write_bytes(("text;label\r\n" + "".join(lines[: 19 if is_edited else 20])).encode("cp1250"))
    stored = DataRecord("pl.csv", "file", FINGERPRINT)
    record = RunRecord(
        recipe="classify",
        recipe_folder="",
        started="",
        base_model=None,
        overrides={},
        settings={},
        data=stored,
        reading=4,
    )
    request = gather_request("classify", {}, data=path)
    table = read_source(path, with_stored_encodings(replace(request, earlier=record))).table
    assert (table.fingerprint == FINGERPRINT, word in table.rows[0]["text"]) == (not is_edited, True)
