"""How a run's exports scored, for the terminal, the report and the card."""

import re
from collections.abc import Sequence

from hfrecipes.metrics.terms import format_value
from hfrecipes.report.rendering import escape, render
from hfrecipes.runs.exports import Export, current_exports
from hfrecipes.runs.folder import RunFolder
from hfrecipes.runs.writing import write_atomically

_OPENING, _CLOSING = "<!-- exports -->", "<!-- /exports -->"
NOTE = "Each was scored in its own engine. Same is the share of its outputs that equal those of the model itself."


def export_table(exports: Sequence[Export]) -> list[list[str]]:
    rows = [
        [
            each.name,
            f"{each.bytes / 1e6:,.0f} MB",
            *(format_value(each.metric, scores[each.metric]) for scores in (each.metrics, each.reference)),
            f"{each.agreement:.1%}",
            f"{each.speedup:.1f}×",
        ]
        for each in exports
    ]
    return [["export", "size", exports[0].metric, "the model's", "same", "speed"], *rows]


def export_verdict(export: Export) -> str:
    return " ".join(render("export.txt", export=export).splitlines())


def add_to_card(run: RunFolder) -> None:
    """The rest of the card stays as it is, since the user may have edited it."""
    path, exports = run.model / "README.md", current_exports(run)
    if not path.exists():
        return
    header, *rows = (f"| {' | '.join(map(escape, row))} |" for row in export_table(exports))
    table = "\n".join([header, "|---|" + "---:|" * 5, *rows])
    verdicts = "\n".join(f"- {escape(export_verdict(each))}" for each in exports)
    section = "\n\n".join([f"{_OPENING}\n## Exports", table, NOTE, verdicts, _CLOSING])
    card = path.read_text(encoding="utf-8")
    card, replaced = re.subn(f"{_OPENING}.*{_CLOSING}", lambda _: section, card, flags=re.DOTALL)
    write_atomically(path, card if replaced else f"{card}\n{section}\n")
