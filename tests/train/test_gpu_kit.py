"""The GPU's check and benchmark, on a CPU. `make gpu-check` runs the recipes that are left out here."""

import json

import pytest

from benchmarks.gpu import bench, check
from hfrecipes.recipe.catalog import bundled_names


@pytest.mark.slow
def test_the_check_passes_and_saves_its_results(tmp_path):
    assert set(bundled_names()) < set(check.CHECKS)
    assert check.main(["probes", "qlora", "embed", "--output", str(tmp_path / "out.json")]) == 0
    assert list(json.loads((tmp_path / "out.json").read_text())["checks"]) == ["probes", "qlora", "embed"]


def test_the_benchmark_times_every_job_beside_the_plain_trainer(tmp_path):
    assert bench.main(["--output", str(tmp_path / "out.json")]) == 0
    found = {(each["job"], each["way"]): each for each in json.loads((tmp_path / "out.json").read_text())["results"]}
    for job in ("full", "lora", "qlora", "uneven"):
        ours, plain = found[job, "hfrecipes"], found[job, "plain"]
        assert min(ours["tokens_a_second"], ours["of_peak"], ours["peak_gb"]) > 0
        assert abs(ours["loss"] - plain["loss"]) < 0.05
