import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parent.parent


def bound(line, operator):
    requirement = Requirement(line)
    (version,) = (each.version for each in requirement.specifier if each.operator == operator)
    return canonicalize_name(requirement.name), Version(version)


def test_each_lower_bound_is_the_version_that_the_tests_run():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines]
    pins = dict(bound(line, "==") for line in (ROOT / "constraints.txt").read_text().splitlines() if line[0] != "#")
    lowest = dict(bound(line, ">=") for line in project["dependencies"] + extras)
    assert lowest == {name: pins[name] for name in lowest}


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
