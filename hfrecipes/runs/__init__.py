"""Reads and writes a run's folder, atomically and with a format version."""

from hfrecipes.runs.folder import FolderInUse, RunFolder
from hfrecipes.runs.record import DataRecord, RunRecord
from hfrecipes.runs.writing import Json, folder_written_aside, to_json, write_atomically

__all__ = [
    "DataRecord",
    "FolderInUse",
    "Json",
    "RunFolder",
    "RunRecord",
    "folder_written_aside",
    "to_json",
    "write_atomically",
]
