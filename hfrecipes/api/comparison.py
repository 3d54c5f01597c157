"""Compares two runs from their folders alone."""

import dataclasses

from hfrecipes.errors import UserError
from hfrecipes.evaluate.bootstrap import ExampleScores, paired_verdict
from hfrecipes.invocation import quoted
from hfrecipes.report.listing import differing_settings
from hfrecipes.runs.folder import RunFolder
from hfrecipes.runs.writing import Json


def compare_runs(first: RunFolder, second: RunFolder) -> Json:
    """The verdict is on the second against the first. Where there can be none, `refused` says why."""
    folders = first, second
    found: Json = {
        "runs": [str(folder.path) for folder in folders],
        "settings": differing_settings([folder.read_record() for folder in folders]),
        "tuned": [folder.read_metrics().get("tuned", {}) for folder in folders],
        "verdict": None,
    }
    scores = [folder.read_optional("scores.json") for folder in folders]
    for folder, stored, tuned in zip(folders, scores, found["tuned"], strict=True):
        if not (stored and tuned):
            status = folder.status()
            why = "it had no labelled row to score" if status == "done" else f"its status is '{status}'"
            return found | {"refused": f"{folder.path} has no final score: {why}."}
    try:
        return found | {
            "verdict": dataclasses.asdict(paired_verdict(ExampleScores(**scores[0]), ExampleScores(**scores[1])))
        }
    except UserError as error:
        one, other = quoted(first.path), quoted(second.path)
        fix = f"To score both on the same rows: hfrecipes eval {one} --model {one} --model {other}"
        return found | {"refused": f"{error} {fix} --data FILE"}
