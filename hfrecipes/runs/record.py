"""What `run.json` says of a run."""

from dataclasses import dataclass, field
from typing import Literal

from hfrecipes.runs.writing import Json

FORMAT_VERSION = 1

UNTRAINED = {"tfidf": "TF-IDF", "frozen": "the frozen base", "few_shot": "few-shot", "nearest": "the nearest row"}
UNTRAINED |= {"dictionary": "the dictionary", "bm25": "BM25", "empty": "the empty answer"}
"""What a user could do in place of fine-tuning."""
BASELINES = {"baseline": "the baseline", "chance": "chance", **UNTRAINED}
BASELINES |= {"dense": "the dense model", "teacher": "the teacher"}
"""Prefixes of a metric's name, for what that metric comes to with something else than the tuned model."""
TRIVIAL = ("baseline", "chance", "empty")
"""The baselines that a model of any use has to beat."""
MORE_ROWS = {
    "held_out": "Raise data.eval_size.",
    "eval_data": "Add rows to --eval-data.",
    "test_data": "Add rows to --test-data.",
}
"""How to get more scored rows, by where they come from."""


def all_leaked(metrics: Json) -> bool:
    """Whether the run has no scored row that training lacks."""
    data = metrics["data"]
    return bool(data["leaked"] >= data["eval_rows"] and not data.get("leaked_left_out"))


@dataclass(frozen=True)
class DataRecord:
    """Which data a run used."""

    name: str
    kind: str
    """`sample`, `file`, `hub` or `memory`."""
    fingerprint: str
    location: str | None = None
    """Its full path or Hub id, by which a resumed run finds it. Rows from Python have none."""


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """The content of `run.json`."""

    format_version: int = FORMAT_VERSION
    status: Literal["running", "done", "failed", "stopped"] = "running"
    error: str | None = None
    recipe: str
    recipe_folder: str
    """Where the modules that the recipe imports are."""
    started: str
    base_model: str | None
    """The Hub id of the model that the run started from, if it has one."""
    overrides: Json
    """What was set on top of `recipe.py`."""
    settings: Json
    """Every setting, as resolved."""
    data: DataRecord
    eval_data: DataRecord | None = None
    test_data: DataRecord | None = None
    mix_data: DataRecord | None = None
    reading: int = 1
    """The version of the rules by which its data was read, and is read again to resume it."""
    working_folder: str | None = None
    """What the relative paths among its settings start from."""
    command: str = ""
    """The words after `hfrecipes` that repeat the run."""
    versions: dict[str, str] = field(default_factory=dict)
    hardware: Json = field(default_factory=dict)

    @property
    def scored_data(self) -> DataRecord | None:
        """Where the scored rows come from, if they were not held out of `data`."""
        return self.test_data or self.eval_data
