import itertools
import json
import signal
from pathlib import Path

import pytest

from hfrecipes import Data, UserError
from hfrecipes.api.plan import Planner
from hfrecipes.api.request import gather_request
from hfrecipes.data import stream
from hfrecipes.objectives import CausalLM
from tests import tiny
from tests.api.test_faults import assert_same_run, at_step

ROWS = [{"text": f"note {at}"} for at in range(100)]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_ROWS", 20)


def test_a_lap_has_each_training_row_once_shuffled_and_no_held_out_one(tiny_model, tmp_path):
    file = tiny.write_rows(tmp_path / "a.jsonl", [*ROWS, *ROWS[:20], {"text": "", "id": 1}])
    request = gather_request("causal_lm", {"data.streaming": True, "max_steps": 9}, data=file, model=tiny_model("gpt2"))
    plan = Planner(request).plan()
    held_out = set(plan.scored.table.rows["text"])
    texts = [plan.spec.detokenize(each.input_ids) for each in itertools.islice(plan.stream, 2 * 112)]
    expected = [row["text"] for row in ROWS + ROWS[:20] if row["text"] not in held_out]
    assert len(held_out) == 4
    assert sorted(texts[:112]) == sorted(texts[112:]) == sorted(expected)
    assert expected != texts[:112] != texts[112:]
    counts = plan.data_counts()
    assert (counts["rows"], counts["train_rows"], counts["dropped"]) == (121, 112, {"text is empty": 1})


@pytest.mark.parametrize("step", [9, 14])
@pytest.mark.slow_except("14")
def test_a_stream_resumes_late_without_encoding_what_it_has_had(step, cli, tiny_model, tmp_path, monkeypatch):
    tiny.write_rows(tmp_path / "a.jsonl", ROWS)
    words = ["run", "causal_lm", "--model", tiny_model("gpt2", resid_pdrop=0.1), "--data", "a.jsonl"]
    words += ["data.streaming=true", "max_steps=15", "per_device_train_batch_size=4", "gradient_accumulation_steps=2"]
    cli(*words, "--output", "whole")
    with monkeypatch.context() as patch:
        at_step(patch, step, lambda: signal.raise_signal(signal.SIGINT))
        cli(*words, "--output", "broken")
    encode, seen = CausalLM.encode, set()
    monkeypatch.setattr(
        CausalLM, "encode", lambda self, row, *a, **k: seen.add(row["text"]) or encode(self, row, *a, **k)
    )
    assert cli(*words, "--output", "broken", "--resume").code == 0
    assert_same_run("whole", "broken")
    assert "note 50" not in seen if step == 14 else "note 70" in seen
    assert (
        len({Path(name, "metrics.json").read_text().partition('"data"')[2][:120] for name in ("whole", "broken")}) == 1
    )
    assert json.loads(Path("whole/metrics.json").read_text())["data"]["rows"] == 100


def test_one_long_text_is_streamed_in_pieces_without_losing_a_byte(tmp_path):
    text = "Ein Absatz über 蜜蜂.\n\n" * 250_000
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    pieces = [
        row["text"]
        for block in stream.RowStream(tmp_path / "a.txt", Data(columns={"text": str})).blocks()
        for row in block.rows
    ]
    assert "".join(pieces) == text
    assert max(map(len, pieces)) < 2 * stream.PIECE_BYTES


def test_a_stream_needs_a_length(tiny_model):
    with pytest.raises(UserError, match="max_steps"):
        Planner(gather_request("causal_lm", {"data.streaming": True}))
