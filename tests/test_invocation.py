"""Suggested commands can be pasted."""

import shlex
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from hfrecipes.invocation import can_be_pasted, install_command, quoted


@pytest.mark.parametrize("word", ["runs/my run", "it's", 'it\'s "$5"', "a\\b", "", "{a}: {b}"])
def test_a_posix_shell_reads_a_word_back(word, monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    assert shlex.split(quoted(word)) == [word]


@pytest.mark.parametrize(
    ("word", "typed"),
    [
        (r"runs\tickets-2", r"runs\tickets-2"),
        (r"C:\My runs\tickets", r'"C:\My runs\tickets"'),
        ("C:\\My runs\\", r'"C:\My runs\\"'),
        ("dog, ball", '"dog, ball"'),
        ("R&D", '"R&D"'),
        ("@support", '"@support"'),
        ('it\'s "late"', '"it\'s ""late"""'),
        ("", '""'),
    ],
)
def test_windows_gets_double_quotes_and_only_where_it_needs_them(word, typed, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert quoted(word) == typed


def test_a_text_that_windows_would_expand_is_not_suggested(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert [can_be_pasted(text) for text in ("It is late", "I paid $5", "%PATH%")] == [True, False, False]


def test_install_advice_names_the_extras_own_requirements():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    for extra in project["optional-dependencies"].keys() - {"dev"}:
        pip, install, *wanted = shlex.split(install_command(extra))
        assert (pip, install) == ("pip", "install")
        assert list(map(Requirement, wanted)) == list(map(Requirement, project["optional-dependencies"][extra]))
