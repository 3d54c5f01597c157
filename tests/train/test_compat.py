"""The private names of other libraries: all in the two compat files, and each still there."""

import ast
import inspect
import textwrap
from pathlib import Path

import accelerate
import pytest
import transformers as tf
from transformers.models.reformer import modeling_reformer as reformer

import hfrecipes

PACKAGE = Path(hfrecipes.__file__).parent
COMPAT = {PACKAGE / folder / "compat.py" for folder in ("modeling", "train")}
OWNERS = [tf.Trainer, tf.TrainingArguments, tf.PreTrainedModel, tf.PreTrainedConfig, tf.GenerationMixin]
OWNERS += [tf.GenerationConfig, accelerate.Accelerator, reformer.ReformerLayer, reformer.LSHSelfAttention]
# How transformers asks a new model to describe itself.
DECLARED = {"_init_weights", "_tied_weights_keys", "_supports_sdpa", "_no_split_modules"}
ALSO_OURS = {"_inner", "_blank", "_sample", "_features", "_loss"}


def private_names(source):
    names = set()
    for node in ast.walk(ast.parse(source)):
        name = getattr(node, "attr", None) or getattr(node, "arg", None)
        if isinstance(node, ast.FunctionDef):
            name = node.name
        elif isinstance(node, ast.Constant):
            name = node.value
        if isinstance(name, str) and name.isidentifier() and name.startswith("_") and not name.startswith("__"):
            names.add(name)
    return names - {"_"}


@pytest.fixture(scope="module")
def upstream():
    return set().union(*(private_names(textwrap.dedent(inspect.getsource(owner))) for owner in OWNERS))


@pytest.mark.parametrize("name", sorted(set().union(*(private_names(path.read_text()) for path in COMPAT))))
def test_upstream_still_has_the_name(name, upstream):
    assert name in upstream


def test_no_other_file_uses_one(upstream):
    found = {}
    for path in set(PACKAGE.rglob("*.py")) - COMPAT:
        tree = ast.parse(source := path.read_text(encoding="utf-8"))
        functions = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
        if names := private_names(source) & upstream - DECLARED - ALSO_OURS - functions:
            found[path.name] = names
    assert not found
