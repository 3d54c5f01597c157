"""The commands that look at runs, or make many. Those that need no model do not import torch."""

import csv
import io
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from hfrecipes.cli import display
from hfrecipes.cli.display import show
from hfrecipes.cli.process import quiet_libraries
from hfrecipes.errors import UserError
from hfrecipes.escaping import as_cell
from hfrecipes.recipe import catalog
from hfrecipes.recipe.values import Settings, parse_pairs
from hfrecipes.report.comparison import comparison_sentence, comparison_tables, write_comparison
from hfrecipes.report.listing import find_runs, flat_rows, sorted_runs
from hfrecipes.report.summary import metric_table
from hfrecipes.runs.folder import RunFolder
from hfrecipes.runs.writing import Json, to_json


def trust(arguments: Namespace) -> Settings:
    return {"model.trust_remote_code": True} if arguments.trust_remote_code else {}


def _show_runs(found: Sequence[Json], arguments: Namespace) -> None:
    found = sorted_runs(found, arguments.sort, reverse=arguments.reverse) if arguments.sort else found
    if arguments.json:
        show(to_json(found))
    elif arguments.csv:
        rows, text = flat_rows(found, every_metric=True), io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(
            map(as_cell, row) for row in [*rows[:1], *map(dict.values, rows)]
        )
        show(text.getvalue().removesuffix("\n"))
    else:
        show(display.runs_table(flat_rows(found, every_metric=False)))


def runs(arguments: Namespace) -> None:
    _show_runs(find_runs(arguments.folder), arguments)


def compare(arguments: Namespace) -> None:
    from hfrecipes.api.comparison import compare_runs

    folders = RunFolder(arguments.first), RunFolder(arguments.second)
    found = compare_runs(*folders)
    page = arguments.output or arguments.second / f"compared-with-{arguments.first.resolve().name}.html"
    write_comparison(found, folders, page)
    if arguments.json:
        show(to_json(found))
    else:
        settings, metrics = comparison_tables(found)
        parts = ["A: {}\nB: {}".format(*found["runs"])]
        parts.append(display.table(settings, numbers=False) if found["settings"] else "Their settings are the same.")
        parts += [display.table(metrics), comparison_sentence(found)] if found["verdict"] else []
        show("\n\n".join([*parts, f"Their curves are in {page}"]))
    if not found["verdict"]:
        raise UserError(found["refused"])


def sweep(arguments: Namespace) -> int:
    from hfrecipes.api.sweep import sweep, winner

    recipe = catalog.find_recipe(arguments.recipe)
    values = {
        name: getattr(arguments, name) for name in ("data", "eval_data", "test_data", "model", "teacher", "config")
    }
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value is not None]
    flags += [
        f"--{name.replace('_', '-')}"
        for name in ("lora", "qlora", "trust_remote_code", "verbose")
        if getattr(arguments, name)
    ]
    folder = Path(arguments.output or f"runs/{recipe.stem}-sweep")
    found = sweep(arguments.recipe, parse_pairs(arguments.settings), flags, folder, resume=arguments.resume)
    _show_runs(found, arguments)
    if not (arguments.json or arguments.csv) and (sentence := winner(found)):
        show(f"\n{sentence}")
    return 0 if any(run["status"] == "done" for run in found) else 1


def replay(arguments: Namespace) -> None:
    folder, settings = RunFolder(arguments.run), parse_pairs(arguments.settings)
    folder.read_record()
    quiet_libraries()
    from hfrecipes.api.replay import replay
    from hfrecipes.api.resolving import resolve

    curve = replay(resolve(folder.path, settings | trust(arguments)), folder, arguments.data)
    if arguments.json:
        show(to_json(curve))
    else:
        columns = {f"step {each['step']:,}": {k: v for k, v in each.items() if k != "step"} for each in curve}
        show(f"{display.table(metric_table(columns))}\n\nThe curve is in {folder.report}")


def demo(arguments: Namespace) -> None:
    folder = RunFolder(arguments.run)
    folder.read_record()
    quiet_libraries()
    from hfrecipes.api.demo import serve
    from hfrecipes.api.resolving import resolve

    serve(resolve(folder.path, trust(arguments)), folder, arguments.port)
