import logging
import os
from pathlib import Path

import datasets
import pytest


@pytest.fixture(autouse=True)
def _own_cache_and_notices(tmp_path_factory, monkeypatch, caplog):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))
    monkeypatch.setattr(logging.getLogger("hfrecipes"), "propagate", True)
    caplog.set_level(logging.INFO, "hfrecipes")


@pytest.fixture
def save(tmp_path):
    """Writes a file exactly as given, with no translation of line ends."""

    def write(name, content, encoding="utf-8"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return path

    return write


@pytest.fixture
def public():
    folder = os.environ.get("HFRECIPES_DATA")
    if not folder:
        pytest.skip("HFRECIPES_DATA does not name the folder of public data")
    return Path(folder)
