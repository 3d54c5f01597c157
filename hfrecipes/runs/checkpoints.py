"""A run's checkpoints: each is written aside with a checksum of every file, and checked before it is used."""

import json
import logging
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from hfrecipes.runs.writing import Json, folder_written_aside, remove_folder, to_json

logger = logging.getLogger("hfrecipes")

MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int

    def progress(self) -> Json:
        """What the run keeps beside the Trainer's own state, such as its place in a stream."""
        return dict(json.loads((self.path / "progress.json").read_bytes()))

    def damage(self) -> str | None:
        try:
            files = dict(json.loads((self.path / MANIFEST).read_bytes())["files"])
        except (OSError, ValueError, KeyError, TypeError):
            return f"its {MANIFEST} is missing or unreadable"
        for name, saved in files.items():
            if not (self.path / name).is_file():
                return f"{name} is missing"
            if checksum(self.path / name) != saved:
                return f"{name} is not what was saved"
        return None


@dataclass(frozen=True)
class Checkpoints:
    path: Path

    def at(self, step: int) -> Checkpoint:
        return Checkpoint(self.path / f"checkpoint-{step}", step)

    def all(self) -> list[Checkpoint]:
        """Oldest first, whole or not."""
        steps = (path.name.partition("-")[2] for path in self.path.glob("checkpoint-*"))
        return [self.at(step) for step in sorted(int(step) for step in steps if step.isdecimal())]

    def whole(self) -> Iterator[Checkpoint]:
        """Newest first. A damaged one is named and passed over."""
        for checkpoint in reversed(self.all()):
            if damage := checkpoint.damage():
                logger.warning(f"Skipping {checkpoint.path}, which is damaged: {damage}.")
            else:
                yield checkpoint

    @contextmanager
    def writing(self, step: int, progress: Json) -> Iterator[Path]:
        with folder_written_aside(self.at(step).path) as aside:
            yield aside
            (aside / "progress.json").write_text(to_json(progress), encoding="utf-8")
            files = {path.relative_to(aside).as_posix(): checksum(path) for path in aside.rglob("*") if path.is_file()}
            (aside / MANIFEST).write_text(to_json({"files": files}, indent=2), encoding="utf-8")

    def rotate(self, limit: int | None, latest: int, best: int | None) -> None:
        """Keep `limit` in all, and the latest and the best whatever that is. Any past the latest were damaged."""
        steps = [each.step for each in self.all()]
        kept = {latest, best} - {None}
        others = [step for step in reversed(steps) if step < latest and step not in kept]
        kept |= set(others[: max(0, limit - len(kept))] if limit else others)
        for step in set(steps) - kept:
            remove_folder(self.at(step).path)
        for leftover in self.path.glob(".checkpoint-*"):
            shutil.rmtree(leftover, ignore_errors=True)


def checksum(path: Path) -> str:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            crc = zlib.crc32(block, crc)
    return f"{path.stat().st_size}:{crc:08x}"
