"""Reads and writes a run's folder, atomically and with a format version."""

import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from hfrecipes.errors import UserError

FORMAT_VERSION = 1


@dataclass(frozen=True)
class DataRecord:
    """Which data a run used."""

    name: str
    kind: str
    """`sample`, `file`, `hub` or `memory`."""
    fingerprint: str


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
    overrides: dict[str, Any]
    """What was set on top of `recipe.py`."""
    settings: dict[str, Any]
    """Every setting, as resolved."""
    data: DataRecord
    eval_data: DataRecord | None = None
    versions: dict[str, str] = field(default_factory=dict)
    hardware: dict[str, Any] = field(default_factory=dict)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe = path / "recipe.py"
        self.held_out = path / "held_out.jsonl"
        self.model = path / "model"
        self.adapter = path / "adapter"
        self.checkpoints = path / "checkpoints"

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
            stored |= {key: DataRecord(**stored[key]) for key in ("data", "eval_data") if stored[key]}
            return RunRecord(**{each.name: stored[each.name] for each in fields(RunRecord) if each.name in stored})
        except (KeyError, TypeError) as error:
            raise UserError(f"{self.path / 'run.json'} is incomplete ({error}). Restore it from a copy.") from error

    def write_record(self, record: RunRecord) -> None:
        write_atomically(self.path / "run.json", to_json(asdict(record), indent=2) + "\n")

    def read_metrics(self) -> dict[str, Any]:
        return self._read_json("metrics.json") if (self.path / "metrics.json").exists() else {}

    def update_metrics(self, **sections: Any) -> None:
        write_atomically(self.path / "metrics.json", to_json(self.read_metrics() | sections, indent=2) + "\n")

    def read_lines(self, name: str) -> list[dict[str, Any]]:
        """The objects of one of the run's JSON Lines files, less a last line that a kill cut short."""
        path = self.path / name
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    def write_lines(self, name: str, entries: Iterable[dict[str, Any]]) -> None:
        write_atomically(self.path / name, "".join(to_json(entry) + "\n" for entry in entries))

    def append_log(self, entry: dict[str, Any]) -> None:
        with (self.path / "log.jsonl").open("a", encoding="utf-8") as log:
            log.write(to_json(entry) + "\n")

    def latest_checkpoint(self) -> tuple[Path | None, int]:
        """The newest whole checkpoint and its step. The Trainer writes its state last."""
        found = [path for path in self.checkpoints.glob("checkpoint-*") if path.name.partition("-")[2].isdigit()]
        for path in sorted(found, key=lambda path: -int(path.name.partition("-")[2])):
            try:
                step = json.loads((path / "trainer_state.json").read_bytes())["global_step"]
            except (OSError, ValueError):
                continue
            if (path / "optimizer.pt").exists():
                return path, step
        return None, 0

    def finished_model(self) -> Path:
        if not self.model.is_dir():
            raise UserError(
                f"{self.path} has no model: its status is '{self.read_record().status}'. "
                f"To go on with it, repeat its command with --output {self.path} --resume."
            )
        return self.model

    def _read_json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.path / name).read_bytes()))
        except (ValueError, TypeError) as error:
            raise UserError(f"{self.path / name} is damaged ({error}). Restore it from a copy.") from error


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: a number that is not finite becomes null."""

    def plain(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: plain(entry) for key, entry in item.items()}
        if isinstance(item, list | tuple):
            return [plain(entry) for entry in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(plain(value), indent=indent, ensure_ascii=False, default=str)


def write_atomically(path: Path, text: str) -> None:
    aside = path.with_name(f".{path.name}.partial")
    with aside.open("w", encoding="utf-8", newline="") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    aside.replace(path)


@contextmanager
def folder_written_aside(path: Path) -> Iterator[Path]:
    """Yields an empty folder, which becomes `path` once the block has ended without an error."""
    aside, old = path.with_name(f".{path.name}.partial"), path.with_name(f".{path.name}.old")
    for leftover in (aside, old):
        shutil.rmtree(leftover, ignore_errors=True)
    aside.mkdir(parents=True)
    try:
        yield aside
        if path.exists():
            path.rename(old)
        aside.rename(path)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(aside, ignore_errors=True)
