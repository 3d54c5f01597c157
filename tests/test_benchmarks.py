"""The benchmarks are too slow to run here, so a name that moves would break them unseen."""

import ast
from pathlib import Path


def test_each_name_that_a_benchmark_takes_from_the_package_exists():
    paths = list((Path(__file__).parent.parent / "benchmarks").rglob("*.py"))
    nodes = [(path, node) for path in paths for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))]
    imports = [pair for pair in nodes if isinstance(pair[1], ast.ImportFrom) and pair[1].module.startswith("hfrecipes")]
    assert imports
    for path, node in imports:
        exec(compile(ast.Module([node], []), path, "exec"), {})
