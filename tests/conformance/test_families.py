"""One family of each kind. `make conformance` runs the same checks on all."""

from pathlib import Path

import pytest

from tests.conformance.checks import CHECKS, Trial
from tests.conformance.families import FAMILIES, QUICK


@pytest.fixture(scope="module", params=[each for each in FAMILIES if each.name in QUICK], ids=lambda each: each.name)
def trial(request, tmp_path_factory):
    return Trial(request.param, tmp_path_factory.mktemp(request.param.name))


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_a_family_conforms(check, trial):
    check(trial)


def test_the_quick_part_covers_each_kind_and_the_manual_lists_every_family():
    assert {each.kind for each in FAMILIES if each.name in QUICK} == {each.kind for each in FAMILIES}
    manual = (Path(__file__).parents[2] / "docs" / "training.md").read_text(encoding="utf-8")
    assert not [each.name for each in FAMILIES if f"`{each.name}`" not in manual]
