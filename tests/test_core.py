"""The core knows no task: it tests no task's class and no metric's name, and patches no object's methods."""

import ast
from pathlib import Path

import pytest

import hfrecipes
from hfrecipes.metrics.terms import BUILT_IN

PACKAGE = Path(hfrecipes.__file__).parent
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py")}
CORE = {
    path: tree
    for path, tree in TREES.items()
    if path.parts[0] != "research" and not (path.parts[0] == "tasks" and len(path.parts) > 2)
}
CLASSES = [node for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
METRICS = BUILT_IN.keys() - {"loss", "cut_off", "copied"}  # These are also the Trainer's key, a status and a field.
FIELDS = {node.target.id for each in CLASSES for node in each.body if isinstance(node, ast.AnnAssign)}
METHODS = {"forward", "generate", "compute_loss", "training_step", "predict", "encode", "collate", "prepare"}


def kinds_of_task():
    """The subclasses of an objective and of a task's parts."""
    bases, kinds = {"Objective", "Predictor", "Evaluator", "OutputConstraint", "_Override"}, set()
    while True:
        known = bases | kinds
        found = {each.name for each in CLASSES if any(names_in(base) & known for base in each.bases)}
        if found == kinds:
            return kinds
        kinds = found


def names_in(node):
    return {getattr(each, "id", None) or getattr(each, "attr", None) for each in ast.walk(node)}


def texts_of(node):
    """A text, or those of a tuple, list or set that is written out."""
    items = node.elts if isinstance(node, ast.Tuple | ast.List | ast.Set) else [node]
    return {each.value for each in items if isinstance(each, ast.Constant)}


TASK_CLASSES = kinds_of_task()


def asks_for_a_task(node):
    if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("isinstance", "issubclass"):
        return bool(names_in(node.args[1]) & TASK_CLASSES)
    if isinstance(node, ast.MatchClass):
        return bool(names_in(node.cls) & TASK_CLASSES)
    return isinstance(node, ast.Compare) and "type" in names_in(node.left) and bool(names_in(node) & TASK_CLASSES)


def asks_for_a_metric(node):
    """`"nll" in sums` only looks a value up, and is allowed."""
    if isinstance(node, ast.Compare):
        is_lookup = isinstance(node.ops[0], ast.In | ast.NotIn)
        return any(
            texts_of(each) & METRICS for each in (node.comparators if is_lookup else [node.left, *node.comparators])
        )
    if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("startswith", "endswith", "replace"):
        return bool(node.args and texts_of(node.args[0]) & METRICS)
    return False


def patches_a_method(node):
    """Or sets a function on another object, which has no field for it."""
    if isinstance(node, ast.Call) and names_in(node.func) & {"setattr", "__setattr__"}:
        return bool(texts_of(node.args[1]) & METHODS)
    if not isinstance(node, ast.Assign):
        return False
    target, value = node.targets[0], node.value
    if isinstance(target, ast.Subscript):
        return "vars" in names_in(target.value) and bool(texts_of(target.slice) & METHODS)
    if not isinstance(target, ast.Attribute) or ast.unparse(target.value) == "self":
        return False
    is_function = isinstance(value, ast.Lambda) or bool(names_in(value) & {"partial", "MethodType"})
    return target.attr in METHODS or (is_function and target.attr not in FIELDS)


@pytest.mark.parametrize(
    ("breaks", "example", "exempt"),
    [
        (asks_for_a_task, "isinstance(task, GenerativeTask)", []),
        (asks_for_a_metric, "name.endswith(('perplexity', 'nll'))", ["metrics/*"]),  # They are defined there.
        # These mend other libraries, which have no hook: DDP runs only `forward`, and FSDP refuses tied weights.
        (patches_a_method, "model.forward = faster", ["*/compat.py", "train/trainer.py", "train/sharding.py"]),
    ],
)
def test_no_core_code_breaks_a_rule(breaks, example, exempt):
    assert any(map(breaks, ast.walk(ast.parse(example))))
    paths = [path for path in CORE if not any(map(path.match, exempt))]
    places = [f"{path}:{node.lineno}" for path in paths for node in ast.walk(CORE[path]) if breaks(node)]
    assert not places, " ".join(places)
