"""Prints the lower bounds of pyproject.toml as exact pins, for `make test-oldest`."""

import re
import tomllib
from pathlib import Path


def lower_bounds() -> dict[str, str]:
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
    extras = [line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines]
    bounds = {}
    for line in project["dependencies"] + extras:
        if not (found := re.match(r"([\w.-]+)>=([\w.]+)", line)):
            raise ValueError(f"{line} in pyproject.toml has no lower bound. Write it as NAME>=VERSION.")
        bounds[found[1]] = found[2]
    return bounds


if __name__ == "__main__":
    for name, version in lower_bounds().items():
        print(f"{name}=={version}")
