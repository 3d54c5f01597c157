"""The exports of a run to other engines, each with the record of how it scored there."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from hfrecipes.errors import UserError
from hfrecipes.runs.checkpoints import checksum
from hfrecipes.runs.folder import RunFolder
from hfrecipes.runs.writing import to_json, write_atomically

RECORD = "export.json"


@dataclass(frozen=True, kw_only=True)
class Export:
    path: Path
    format: str
    size: str
    bytes: int
    agreement: float
    """The share of held-out outputs that equal those of `model/`."""
    metrics: dict[str, float]
    """In the export's own engine."""
    reference: dict[str, float]
    """Of `model/`, scored in the same way."""
    speedup: float
    metric: str
    """The one that it is judged by."""
    interval: list[float] | None
    """Of the change in that metric."""
    lost_quality: bool
    larger: str | None
    """The next size up."""
    problems: list[str]
    """Ways in which it is prompted or stops otherwise than `model/`."""
    method: str
    notes: list[str] = field(default_factory=list)
    """What `model/` can do and it cannot."""
    by_agreement: bool = False
    """Whether no labelled row was held out, so that it was only compared with the answers of `model/`."""
    weights: list[str] = field(repr=False)
    """The checksums of the weights that it was made from."""

    @property
    def name(self) -> str:
        return f"{self.format}-{self.size}"

    def write(self, folder: Path) -> None:
        stored = {key: value for key, value in asdict(self).items() if key != "path"}
        write_atomically(folder / RECORD, to_json(stored, indent=2) + "\n")


def weights_of(run: RunFolder) -> list[str]:
    return [checksum(path) for path in sorted(run.model.glob("*.safetensors"))]


def _read(folder: Path) -> Export:
    try:
        return Export(path=folder, **json.loads((folder / RECORD).read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{folder / RECORD} is damaged ({error}). Delete that folder, and export again.") from error


def _folders(run: RunFolder) -> list[Path]:
    return sorted(path.parent for path in run.exports.glob(f"[!.]*/{RECORD}"))


def current_exports(run: RunFolder) -> list[Export]:
    """Less those that were made before the run was trained further."""
    exports = [_read(folder) for folder in _folders(run)]
    weights = weights_of(run) if exports else []
    return [each for each in exports if each.weights == weights]


def find_export(run: RunFolder, given: str | Path) -> Export:
    """By its name, its folder, a file in that, or its format if only one has it."""
    path, folders = Path(given).expanduser(), _folders(run)
    of_format = [each for each in folders if each.name.rpartition("-")[0] == str(given)]
    places = [run.exports / path, path.parent if path.is_file() else path]
    if len(of_format) == 1:
        places += of_format
    folder = next((each for each in places if each != run.path and (each / RECORD).is_file()), None)
    if folder is None:
        has = f"It has {', '.join(each.name for each in folders)}" if folders else "Make one with `hfrecipes export`"
        raise UserError(f"{run.path} has no export '{given}'. {has}.")
    export = _read(folder)
    if export.weights != weights_of(run):
        raise UserError(f"{folder} was made from other weights than those in {run.model}. Export again.")
    return export
