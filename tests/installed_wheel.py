"""Builds the wheel, installs it in an environment of its own, and uses it from another folder.

The environment borrows this one's dependencies, but not its editable hfrecipes.
"""

import json
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).parent.parent


def main(folder):
    source, environment = folder / "source", folder / "environment"
    for name in ("hfrecipes", "recipes"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, source], check=True)
    venv.create(environment)
    subprocess.run([*pip, "--python", environment, "install", "--no-deps", *folder.glob("*.whl")], check=True)
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    missing = [path for path in ROOT.glob("hfrecipes/**/*.py") if not (packages / path.relative_to(ROOT)).exists()]
    assert not missing and (packages / "hfrecipes" / "py.typed").exists(), missing

    model = ROOT / "tests" / "fixtures" / "format_1" / "model"
    words = ["run", "recipes/wiki_ppl.py", "--data", "sample", "--model", model, "max_steps=2", "data.eval_limit=1"]
    done = subprocess.run([environment / "bin" / "hfrecipes", *words], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0 and "the bundled recipe wiki_ppl is used" in done.stderr, done.stderr
    assert str(packages) in (folder / "runs" / "wiki_ppl" / "run.json").read_text()
    words = ["run", "keywords2text", "--model", model, "max_steps=2", "data.eval_limit=1", "data.limit=8"]
    done = subprocess.run([environment / "bin" / "hfrecipes", *words], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "all_covered" in json.loads((folder / "runs" / "keywords2text" / "metrics.json").read_text())["tuned"]
    print("The wheel works.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name).resolve())
