import subprocess
import sys
from pathlib import Path

import pytest
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.lower_bounds import lower_bounds

ROOT = Path(__file__).parent.parent


def test_each_dependency_has_a_lower_bound_and_a_pin_that_is_no_older():
    pins = [line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines() if line[0] != "#"]
    pinned = {canonicalize_name(name): Version(version) for name, version in pins}
    bounds = {name: Version(version) for name, version in lower_bounds().items()}
    assert not [name for name, bound in bounds.items() if pinned[name] < bound]
    on_colab = {"torch": "2.11", "numpy": "2.1", "transformers": "5.17"}
    assert all(bounds[name] <= Version(version) for name, version in on_colab.items())


@pytest.mark.slow
def test_no_module_needs_one_that_windows_lacks():
    script = """
import importlib, pkgutil, signal, sys
import datasets, evaluate, peft, sacrebleu, transformers.trainer  # They choose by the platform, which cannot be faked.
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios"]))
del signal.SIGKILL, signal.SIGHUP, signal.SIGPIPE, signal.SIGALRM
import hfrecipes
for each in pkgutil.walk_packages(hfrecipes.__path__, "hfrecipes."):
    if not each.name.endswith("__main__"):
        importlib.import_module(each.name)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
