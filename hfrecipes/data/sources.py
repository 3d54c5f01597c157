"""Works out what a source is, lists its files, and picks the reader for each."""

import difflib
import glob
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from hfrecipes.data import books, delimited, json_files, plain, poems
from hfrecipes.data.decoding import TextFile
from hfrecipes.data.layouts import laid_out
from hfrecipes.data.records import CONLL, DELIMITED, JSON, TEXT, File, Part, Request, counted, listing
from hfrecipes.data.versions import Since
from hfrecipes.errors import UserError, fix_for

if TYPE_CHECKING:
    import datasets
    import pandas

Source: TypeAlias = "str | Path | datasets.Dataset | pandas.DataFrame | Sequence[Mapping[str, Any]]"
Kind = Literal["file", "hub", "memory"]

_READABLE = TEXT | CONLL | JSON | DELIMITED | {".xlsx", ".xlsm", ".parquet"}
_UNREADABLE = {
    **dict.fromkeys((".doc", ".docx", ".odt", ".rtf", ".pdf", ".epub", ".pages"), "Save it as plain text"),
    **dict.fromkeys((".xls", ".ods", ".numbers"), "Save it as xlsx or CSV"),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".rar", ".bz2", ".xz", ".zst"), "Unpack it first"),
}
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.+-]+)?(@[\w.]+)?", re.ASCII)
_SPLIT = re.compile(r"(?<![a-z])(train|test|dev|val|valid|validation|eval)(?![a-z])", re.IGNORECASE)
_ABOUT_THE_FOLDER = re.compile(r"(readme|licen[cs]e|copying)(\.\w+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Origin:
    name: str
    kind: Kind
    parts: Sequence[Callable[[], Part]]
    """Each opens one."""
    files: Sequence[File] = ()
    """The files whose bytes decide the rows. With none, nothing prepared earlier can be reused."""


def locate(source: Source, request: Request, max_rows: int | None = None) -> Origin:
    """`datasets` and openpyxl are imported where they are needed, so that a fault in a text file is told at once."""
    if not isinstance(source, str | os.PathLike):
        from hfrecipes.data import frames

        return Origin(frames.MEMORY_NAME, "memory", [partial(frames.read_memory, source, request)])
    given = os.fspath(source)
    if not given.strip():
        raise UserError("The data's path is empty. Give a file, a folder, a glob or a Hub data set.")
    path = Path(os.path.expanduser(given))  # noqa: PTH111 - Path.expanduser raises on an unknown user.
    name = Path(os.path.normpath(path.absolute())).name
    if path.is_dir():
        if _is_saved_dataset(path):
            from hfrecipes.data import frames

            return Origin(name, "file", [partial(frames.read_saved_dataset, path, name, request)])
        files = _readable_files(list(_walk(path)), path, name, request)
    elif path.is_file():
        files = [File(path, name)]
    elif path.exists():
        raise UserError(f"{given} is not a regular file, and data is read more than once. Save it to a file first.")
    elif re.search(r"[*?[]", given):
        root = Path(*path.parts[: next(i for i, piece in enumerate(path.parts) if re.search(r"[*?[]", piece))])
        matches = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207
        if not matches:
            raise UserError(f"No file matches {given}.")
        files = _readable_files([match for match in matches if match.is_file()], root, name, request)
    elif isinstance(source, str) and _is_hub_id(given):
        from hfrecipes.data import hub

        return Origin(given, "hub", [partial(hub.read_hub, given, request, max_rows)])
    else:
        raise _no_such_file(path, given)
    whole = laid_out(files, request)
    if isinstance(whole, Part):
        return Origin(name, "file", [lambda: whole], files)
    return Origin(name, "file", [partial(read_file, file, request) for file in files], files)


def _is_saved_dataset(folder: Path) -> bool:
    is_dataset = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return is_dataset or (folder / "dataset_dict.json").is_file()


@contextmanager
def file_errors() -> Iterator[None]:
    """Reports a file that cannot be opened, or a full disk, as the user's to fix."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"{error.filename or 'The data'} cannot be read or prepared: {error.strerror or error}. "
            f"{fix_for(error.errno)}, and try again."
        ) from error


def _is_hub_id(given: str) -> bool:
    path = Path(given)
    has_file_suffix = File(path, given).suffix in _READABLE | _UNREADABLE.keys() or path.suffix == ".gz"
    # Under a folder that exists here, a name close to one of its entries is a slip and not a Hub id.
    return _HUB_ID.fullmatch(given) is not None and not has_file_suffix and not _nearest(path)


def _nearest(path: Path) -> Path | None:
    names = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    close = difflib.get_close_matches(path.name, names, n=1, cutoff=0.7)
    return path.parent / close[0] if close else None


def _no_such_file(path: Path, given: str) -> UserError:
    if re.match(r"\w+://", given):
        return UserError(f"{given} is an address. Download the file first, or give a Hub data set as owner/name.")
    if nearest := _nearest(path):
        return UserError(f"{given}: no such file or folder. Did you mean {nearest}?")
    hint = "" if path.suffix or len(path.parts) > 1 else " A Hub data set is written owner/name."
    return UserError(f"{given}: no such file or folder.{hint}")


def _walk(folder: Path) -> Iterator[Path]:
    for root, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not _is_hidden(name)]
        yield from (Path(root, name) for name in names)


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name in ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")


def _is_in_a_run(folder: Path, root: Path) -> bool:
    for each in (folder, *folder.parents):
        if each == root:
            break
        if (each / "sweep.json").is_file() or ((each / "run.json").is_file() and (each / "recipe.py").is_file()):
            return True
    return False


def _readable_files(paths: list[Path], root: Path, name: str, request: Request) -> list[File]:
    if request.has(Since.FOLDER_SPLITS):  # A run may be written into the folder of its own data.
        folders = {path.parent for path in paths}
        ours = {folder for folder in folders if _is_in_a_run(folder, root)}
        paths = [path for path in paths if path.parent not in ours]
    found = [File(path, path.relative_to(root).as_posix(), True) for path in paths if not _is_hidden(path.name)]
    # Numbers sort by value, so that chapter 10 follows chapter 9.
    found.sort(key=lambda file: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name), file.name))
    files, skipped = [], []
    readable = _READABLE if request.has(Since.FIELD_LAYOUTS) else _READABLE - {".conllu"}
    for file in found:
        is_numbered_text = file.path.name.isdecimal() and "label" in request.spec.columns  # As in 20 Newsgroups.
        is_readable = file.suffix in readable or (is_numbered_text and request.has(Since.FIELD_LAYOUTS))
        if is_readable and file.path.is_file() and not _ABOUT_THE_FOLDER.fullmatch(file.name):
            files.append(file)
        else:
            skipped.append(file.name)
    if not files:
        holds = f" It holds {listing(skipped, 5)}." if skipped else ""
        raise UserError(f"{name} has no text, CSV, TSV, JSON, xlsx or Parquet file to read.{holds}")
    if skipped:
        request.warn(f"{name}: skipped {counted(len(skipped), 'file')}: {listing(skipped, 5)}.")
    return _of_one_split(files, name, request) if request.has(Since.FOLDER_SPLITS) and not request.for_inputs else files


def _of_one_split(files: list[File], name: str, request: Request) -> list[File]:
    """A folder of `train.csv` and `test.csv` is read as a Hub data set is, so that the test rows are not learned."""
    splits = {file: match[0].lower() for file in files if (match := _SPLIT.search(file.name))}
    patterns = {file: re.sub(r"\d+", "", _SPLIT.sub("*", file.name)) for file in splits}
    of_training = {patterns[file] for file, split in splits.items() if split == "train"}
    splits = {file: split for file, split in splits.items() if patterns[file] in of_training}
    wanted = next((split for split in request.reading.splits if split in splits.values()), "train")
    left_out = [file for file, split in splits.items() if split != wanted]
    if left_out:
        names = listing((file.name for file in left_out), 3)
        request.tell(f"{name}: reading its {wanted} split, and not {names}. Another is read if you name its file.")
    return [file for file in files if splits.get(file, wanted) == wanted]


def read_file(file: File, request: Request) -> Part:
    if file.suffix in _UNREADABLE:
        raise UserError(f"{file.name}: {file.suffix} files cannot be read. {_UNREADABLE[file.suffix]}.")
    with file.path.open("rb") as stream:
        magic = stream.read(5)
    if magic.startswith(b"PK\x03\x04") or file.suffix in (".xlsx", ".xlsm"):
        from hfrecipes.data import workbooks

        return workbooks.read_workbook(file, request)
    if file.suffix == ".parquet" or magic == b"PAR1\x15":
        from hfrecipes.data import frames

        return frames.read_parquet(file)
    if magic == b"{\\rtf":
        raise UserError(f"{file.name} is rich text (RTF). Save it as plain text.")
    text = TextFile(file, request, unfence=file.suffix in JSON | DELIMITED)
    if text.head(50).startswith("version https://git-lfs"):
        raise UserError(f"{file.name} is a Git LFS pointer and not the data. Run `git lfs pull`.")
    if file.suffix in JSON:
        return json_files.read_json(text, request)
    if isinstance(part := laid_out(text, request), Part):
        return part
    if file.suffix in DELIMITED:
        return delimited.read_delimited(text, request)
    return _read_plain(text, request)


def _read_plain(text: TextFile, request: Request) -> Part:
    spec = request.spec
    if spec.unit == "poem" and poems.has_records(text):
        return poems.read_poems(text, request)
    if len(spec.columns) > 1 or spec.unit == "line" or list[dict] in spec.columns.values():
        if json_files.looks_like_json(text):
            return json_files.read_json(text, request)
        if len(request.needed) > 1 or delimited.is_table(text, request):
            return delimited.read_delimited(text, request)
    if request.for_inputs:
        return plain.read_lines(text, request)
    text.left_out = books.boilerplate(text, request)
    readers = {"document": plain.read_document, "poem": poems.read_poems, "line": plain.read_texts}
    return readers[spec.unit](text, request)
