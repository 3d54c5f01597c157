"""The files of a run by name, and what `run.json` says of it."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from hfrecipes.errors import UserError
from hfrecipes.invocation import quoted
from hfrecipes.runs.checkpoints import Checkpoints, checksum
from hfrecipes.runs.writing import Json, to_json, write_atomically

FORMAT_VERSION = 1

UNTRAINED = {"tfidf": "TF-IDF", "frozen": "the frozen base", "few_shot": "few-shot", "nearest": "the nearest row"}
UNTRAINED |= {"zero_shot": "the nearest name", "dictionary": "the dictionary", "bm25": "BM25"}
UNTRAINED |= {"empty": "the empty answer"}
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
    "cross_validation": "Label more rows.",
}
"""How to get more scored rows, by where they come from."""


def all_leaked(metrics: Json) -> bool:
    """Whether the run has no scored row that training lacks."""
    data = metrics["data"]
    return bool(data["leaked"] >= data["eval_rows"] > 0 and not data.get("leaked_left_out"))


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
    unlabelled_data: DataRecord | None = None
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


class FolderInUse(UserError):
    pass


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe = path / "recipe.py"
        self.held_out = path / "held_out.jsonl"
        self.model = path / "model"
        self.adapter = path / "adapter"
        self.exports = path / "exports"
        self.rounds = path / "rounds"
        self.report = path / "report.html"
        self.checkpoints = Checkpoints(path / "checkpoints")

    @property
    def dense(self) -> "RunFolder":
        """Where a pruned run tunes its dense model."""
        return RunFolder(self.path / "dense")

    def fold(self, number: int) -> "RunFolder":
        """Where cross-validation tunes one of its models, until that is scored."""
        return RunFolder(self.path / f"fold-{number}")

    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    def read_record(self) -> RunRecord:
        if not self.exists():
            raise UserError(f"{self.path} is not a run: it has no run.json. Give a folder that `hfrecipes run` wrote.")
        stored = self._read_json("run.json")
        if stored.get("format_version", 0) > FORMAT_VERSION:
            raise UserError(
                f"{self.path} has run format {stored['format_version']}, and this hfrecipes reads up to "
                f"{FORMAT_VERSION}. Upgrade hfrecipes."
            )
        try:
            sources = ("data", "eval_data", "test_data", "mix_data", "unlabelled_data")
            stored |= {key: DataRecord(**stored[key]) for key in sources if stored.get(key)}
            return RunRecord(**{each.name: stored[each.name] for each in fields(RunRecord) if each.name in stored})
        except (KeyError, TypeError) as error:
            raise UserError(f"{self.path / 'run.json'} is incomplete ({error}). Restore it from a copy.") from error

    def write_record(self, record: RunRecord) -> None:
        write_atomically(self.path / "run.json", to_json(asdict(record), indent=2) + "\n")

    def read_optional(self, name: str) -> Json:
        """One of the JSON files that a run writes as it goes, or nothing if it has not come so far."""
        return self._read_json(name) if (self.path / name).exists() else {}

    def write_json(self, name: str, content: Json) -> None:
        write_atomically(self.path / name, to_json(content) + "\n")

    def read_metrics(self) -> Json:
        return self.read_optional("metrics.json")

    def update_metrics(self, **sections: Any) -> None:
        write_atomically(self.path / "metrics.json", to_json(self.read_metrics() | sections, indent=2) + "\n")

    def read_lines(self, name: str) -> list[Json]:
        """The objects of one of the run's JSON Lines files, less a last line that a kill cut short."""
        path = self.path / name
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        try:
            return [json.loads(line) for line in lines]
        except ValueError as error:
            raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from error

    def write_lines(self, name: str, entries: Iterable[Json]) -> None:
        write_atomically(self.path / name, "".join(to_json(entry) + "\n" for entry in entries))

    def cut_log(self, step: int) -> None:
        """Drops what was logged after the step that the run goes on from."""
        log = self.read_lines("log.jsonl")
        self.write_lines("log.jsonl", [entry for entry in log if entry["step"] <= step and "export" not in entry])

    def append_log(self, entry: Json) -> None:
        with (self.path / "log.jsonl").open("a", encoding="utf-8") as log:
            log.write(to_json(entry) + "\n")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Held for as long as a process writes the run. The system lets go of it if that process is killed."""
        try:
            lock = FileLock(self.path / ".lock", timeout=0.5).acquire()
        except Timeout as error:
            raise FolderInUse(
                f"Another process is writing {self.path}. Wait for it, or choose another --output."
            ) from error
        with lock:
            yield

    def status(self) -> str:
        """As in `run.json`, or `killed` where that says `running` and no process is."""
        status = self.read_record().status
        with suppress(OSError, FolderInUse):
            if status == "running":
                with self.locked():
                    return "killed"
        return status

    def finished_model(self) -> Path:
        if not self.model.is_dir():
            raise UserError(
                f"{self.path} has no model: its status is '{self.status()}'. "
                f"To go on with it, repeat its command with --output {quoted(self.path)} --resume."
            )
        return self.model

    def note_export(self) -> None:
        """The card and its plot are left out, since they are the user's to edit."""
        files = (path for path in self.model.iterdir() if path.is_file() and path.suffix not in (".md", ".svg"))
        self.write_json("export.json", {path.name: checksum(path) for path in files})

    def export_damage(self) -> str | None:
        """Settings may have been edited, so only the weights must be what was written."""
        from safetensors import SafetensorError, safe_open

        noted = self.read_optional("export.json")
        for name in sorted({"config.json", *noted, *(path.name for path in self.model.glob("[!.]*"))}):
            path = self.model / name
            try:
                if path.suffix == ".safetensors":
                    safe_open(path, "numpy")
                    if name in noted and checksum(path) != noted[name]:
                        return f"{name} is not what was saved"
                elif path.suffix == ".json":
                    json.loads(path.read_bytes())
                else:
                    path.stat()
            except (OSError, ValueError, SafetensorError):
                return f"{name} is missing or unreadable"
        return None if any(self.model.glob("*.safetensors")) else "it has no weights"

    def _read_json(self, name: str) -> Json:
        try:
            return dict(json.loads((self.path / name).read_bytes()))
        except (ValueError, TypeError) as error:
            raise UserError(f"{self.path / name} is damaged ({error}). Restore it from a copy.") from error
