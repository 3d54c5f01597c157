"""Writes a recipe that was built in memory as a file, so that its run can be opened later."""

import ast
import dataclasses
import inspect
import re
import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path
from types import FunctionType, GenericAlias, ModuleType, UnionType
from typing import Any

from hfrecipes.errors import UserError
from hfrecipes.recipe.catalog import RecipeFile, execute, public_package
from hfrecipes.recipe.spec import Recipe


def as_file(recipe: Recipe) -> RecipeFile:
    """The recipe as code. That code is what runs, so the run folder's copy is known to work."""
    writer = _Writer()
    expression = writer.expression(recipe)
    parts = ['"""A recipe that was built in Python."""', "from __future__ import annotations"]
    source = "\n\n".join([*parts, "\n".join(sorted(writer.imports)), *writer.definitions, f"RECIPE = {expression}\n"])
    return RecipeFile("recipe", source, execute(source, "recipe.py"), Path.cwd())


class _Writer:
    def __init__(self) -> None:
        self.imports: set[str] = set()
        self.definitions: list[str] = []
        self._defined: set[str] = set()

    def expression(self, value: Any) -> str:
        if isinstance(value, GenericAlias | UnionType):
            return repr(value)
        if callable(value) and hasattr(value, "__name__"):
            return self._named(value)
        if isinstance(value, list):
            return f"[{', '.join(map(self.expression, value))}]"
        if isinstance(value, tuple):
            return f"({''.join(self.expression(item) + ', ' for item in value)})"
        if dataclasses.is_dataclass(value):
            given = [field.name for field in dataclasses.fields(value) if getattr(value, field.name) != field.default]
            arguments = ", ".join(f"{name}={self.expression(getattr(value, name))}" for name in given)
            return f"{self._named(type(value))}({arguments})"
        if isinstance(value, Mapping):
            return "{" + ", ".join(f"{key!r}: {self.expression(item)}" for key, item in value.items()) + "}"
        if isinstance(value, re.Pattern):
            self.imports.add("import re")
            return f"re.compile({value.pattern!r}, {value.flags})"
        try:
            ast.literal_eval(repr(value))
        except (ValueError, SyntaxError) as error:
            raise _unwritable(f"a {type(value).__name__}") from error
        return repr(value)

    def _named(self, value: Any) -> str:
        name, module = value.__name__, getattr(value, "__module__", None) or type(value).__module__
        if module == "builtins" or name in self._defined:
            return name
        if module.startswith("hfrecipes."):
            # From the public package, where there is one, since the modules inside may move.
            self.imports.add(f"from {public_package(name) or module} import {name}")
        elif _is_installed(module):
            self.imports.add(f"from {module} import {name}")
        elif isinstance(value, FunctionType) and name != "<lambda>":
            self._define(value)
        else:
            raise _unwritable("a lambda" if name == "<lambda>" else f"the class {name}")
        return name

    def _define(self, function: FunctionType) -> None:
        self._defined.add(function.__name__)
        try:
            source = textwrap.dedent(inspect.getsource(function))
        except OSError as error:
            raise _unwritable(f"the function {function.__name__}, whose source cannot be read") from error
        visible = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
        tree = ast.parse(source)
        local = set(function.__code__.co_varnames)
        for name in sorted({node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} & visible.keys() - local):
            value = visible[name]
            if isinstance(value, ModuleType):
                self.imports.add(f"import {value.__name__} as {name}")
            elif name != "Row" and (expression := self.expression(value)) != name:
                self.definitions.append(f"{name} = {expression}")
        self.definitions.append(source)


def _is_installed(module: str) -> bool:
    package = module.partition(".")[0]
    return package in sys.stdlib_module_names or "site-packages" in str(
        getattr(sys.modules.get(package), "__file__", "")
    )


def _unwritable(what: str) -> UserError:
    return UserError(
        f"A run keeps its recipe as a file, and this one uses {what}. "
        "Use named functions and plain values, or write the recipe in a .py file and pass its path."
    )
