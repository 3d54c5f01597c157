"""Reads and writes a run's folder, atomically and with a format version."""

from hfrecipes.runfolder.folder import FolderInUse, RunFolder
from hfrecipes.runfolder.record import DataRecord, RunRecord
from hfrecipes.runfolder.writing import folder_written_aside, to_json, write_atomically

__all__ = ["DataRecord", "FolderInUse", "RunFolder", "RunRecord", "folder_written_aside", "to_json", "write_atomically"]
