"""Each command: call the Python API, and print. The API is imported late, because it imports torch."""

import csv
import io
import re
import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from hfrecipes import ranks
from hfrecipes.cli import display
from hfrecipes.cli.display import check_summary, show
from hfrecipes.cli.process import import_libraries
from hfrecipes.data.inputs import check_source
from hfrecipes.data.poems import read_template
from hfrecipes.errors import UserError
from hfrecipes.invocation import program, quoted
from hfrecipes.limits import check_generation
from hfrecipes.recipe import catalog
from hfrecipes.recipe.settings import Settings, apply_settings, guess, parse_pairs, read_config
from hfrecipes.recipe.spec import ObjectiveSettings, Pretrained, Recipe
from hfrecipes.report.brief import run_summary
from hfrecipes.report.exports import NOTE, export_table, export_verdict
from hfrecipes.report.listing import find_runs, flat_rows, sorted_runs
from hfrecipes.report.page import comparison_sentence, comparison_tables, write_comparison
from hfrecipes.report.rendering import render
from hfrecipes.report.summary import metric_table, remark
from hfrecipes.runs.folder import RunFolder
from hfrecipes.runs.writing import Json, to_json
from hfrecipes.terminal import as_cell, plain

if TYPE_CHECKING:
    from hfrecipes.api.request import ResolvedRecipe
    from hfrecipes.api.runs import Run
    from hfrecipes.generate.batches import Conversation, Generation

_GENERATE_SETTING = re.compile(r"((data|objective|model)\.[\w.]+|use_cpu)=")
_SOURCES = ("data", "eval_data", "test_data", "labels", "unlabelled", "model", "teacher", "config")
_OF_EVERY_RUN = (*_SOURCES, "lora", "qlora", "trust_remote_code")


def _resolve(arguments: Namespace, settings: Settings, model: str | None = None) -> "ResolvedRecipe":
    """The command's run or recipe. A wrong name is told before torch is imported."""
    target = arguments.run if "run" in arguments else arguments.target
    if "run" in arguments:
        RunFolder(target).read_record()
    elif not RunFolder(Path(target)).exists():
        catalog.find_recipe(target)
    import_libraries()
    from hfrecipes.api.request import resolve

    return resolve(target, settings | ({"model.trust_remote_code": True} if arguments.trust_remote_code else {}), model)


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
    given = {f"--{name.replace('_', '-')}": getattr(arguments, name) for name in (*_OF_EVERY_RUN, "minutes", "verbose")}
    flags = [f"{flag}={value}" for flag, value in given.items() if isinstance(value, str)]
    flags += [flag for flag, value in given.items() if value is True]
    folder = Path(arguments.output or f"runs/{recipe.stem}-sweep")
    found = sweep(arguments.recipe, parse_pairs(arguments.settings), flags, folder, resume=arguments.resume)
    _show_runs(found, arguments)
    if not (arguments.json or arguments.csv) and (sentence := winner(found)):
        show(f"\n{sentence}")
    return 0 if any(run["status"] == "done" for run in found) else 1


def replay(arguments: Namespace) -> None:
    folder, resolved = RunFolder(arguments.run), _resolve(arguments, parse_pairs(arguments.settings))
    from hfrecipes.api.evaluation import replay

    curve = replay(resolved, folder, arguments.data)
    if arguments.json:
        show(to_json(curve))
    else:
        columns = {f"step {each['step']:,}": {k: v for k, v in each.items() if k != "step"} for each in curve}
        show(f"{display.table(metric_table(columns))}\n\nThe curve is in {folder.report}")


def demo(arguments: Namespace) -> None:
    resolved = _resolve(arguments, {})
    from hfrecipes.api.demo import launch

    launch(resolved, RunFolder(arguments.run), arguments.port).block_thread()


def _open(arguments: Namespace) -> "Run":
    folder = RunFolder(arguments.run)
    folder.read_record()
    folder.finished_model()
    import_libraries()
    from hfrecipes.api.runs import load

    return load(arguments.run, trust_remote_code=arguments.trust_remote_code)


def export(arguments: Namespace) -> int:
    made = _open(arguments).export(arguments.to, arguments.quantize)
    if arguments.json:
        show(to_json({name: value for name, value in asdict(made).items() if name != "weights"}))
        return int(bool(made.problems))
    scores, run = metric_table({"model/": made.reference, made.name: made.metrics}), quoted(str(arguments.run))
    parts = [export_verdict(made), display.table(export_table([made])), display.table(scores), NOTE]
    command = f"generate {run} --engine {made.name} INPUT"
    if made.lost_quality and made.larger:
        command = f"export {run} --to {made.format} --quantize {made.larger}"
    place = f"It is in {arguments.run / 'exports' / made.name}."
    show("\n\n".join([*parts, place if made.problems else f"{place} Next:\n  {program()} {command}"]))
    return int(bool(made.problems))


def serve(arguments: Namespace) -> None:
    options = {"min_confidence": arguments.min_confidence, "precision": arguments.precision}
    _open(arguments).serve(arguments.host, arguments.port, api_key=arguments.api_key, **options)


def chat(arguments: Namespace) -> None:
    options = {name: getattr(arguments, name) for name in ("max_new_tokens", "temperature", "seed")}
    conversation = _open(arguments).chat(arguments.system, **options)
    opening, is_typed = list(conversation.turns), sys.stdin.isatty()
    if is_typed:
        with suppress(ImportError):
            import readline  # noqa: F401  Importing it gives `input` its line editing.
        print("/new starts again, and /quit or Ctrl-D ends. Ctrl-C stops a reply.", file=sys.stderr)
    while True:
        try:
            text = input("\n> " if is_typed else "").strip()
        except EOFError:
            return
        if text == "/quit":
            return
        if text == "/new":
            conversation.turns = list(opening)
        elif text and (said := _reply(conversation, text, is_typed=is_typed)):
            print(plain(f"[{said}]"), file=sys.stderr)


def _reply(conversation: "Conversation", text: str, *, is_typed: bool) -> str:
    """Prints it as it comes, and returns any remark."""
    try:
        reply = conversation.say(text, lambda piece: print(plain(piece), end="", flush=True))
    except UserError as error:
        return str(error)
    except KeyboardInterrupt:
        if not is_typed:
            raise
        return "stopped, and left out of the history"
    finally:
        print(flush=True)
    return remark(reply.status, reply.note)


def list_recipes(arguments: Namespace) -> None:
    show(display.recipe_list([catalog.describe(name) for name in catalog.bundled_names()]))


def copy(arguments: Namespace) -> None:
    path = catalog.copy_recipe(arguments.recipe, arguments.file)
    show(f"Wrote {path}. Edit it, then: {program()} run {quoted(path)}")


def _run_options(arguments: Namespace) -> tuple[Settings, Settings]:
    """The flags that `run` and `check` share, less `--resume`, and the settings."""
    settings = parse_pairs(arguments.settings) | ({"minutes": arguments.minutes} if arguments.minutes else {})
    catalog.find_recipe(arguments.recipe)
    in_file, configured = read_config(Path(arguments.config)) if arguments.config else ({}, {})
    names = (*_OF_EVERY_RUN, "output", "push", "public")
    for name in settings.keys() & {*names, "recipe", "resume"}:
        raise UserError(f"{name} is not a setting. Use the option --{name.replace('_', '-')}.")
    options = {name: getattr(arguments, name) for name in names}
    if not arguments.resume:  # A stored run is read by its own recipe and rules.
        labels = {"data.labels": arguments.labels} if arguments.labels else {}
        _check_files(
            arguments.recipe, configured | settings | labels, in_file | {k: v for k, v in options.items() if v}
        )
    import_libraries()
    return options, settings


def _check_files(recipe: str, settings: Settings, options: Settings) -> None:
    """Tells of a missing file or column before torch is imported, which takes seconds."""
    if (data := catalog.written_data(recipe)) is None:
        return
    given = {key: value for key, value in settings.items() if key.startswith("data.")}
    data = apply_settings(Recipe(model=Pretrained(""), data=data, objective=ObjectiveSettings()), given, {}).data
    for name, split in {"data": "train", "eval_data": "dev", "test_data": "test"}.items():
        if options.get(name) is not None and not catalog.is_sample(options[name]):
            check_source(options[name], data, split)


def check(arguments: Namespace) -> None:
    if arguments.resume:
        raise UserError("`check` rehearses a run from its start. Leave --resume out.")
    options, settings = _run_options(arguments)
    from hfrecipes.api.check import check
    from hfrecipes.api.request import gather_request

    found = check(gather_request(arguments.recipe, settings, **options))
    show(to_json(found.as_json()) if arguments.json else check_summary(found))


def run(arguments: Namespace) -> None:
    options, settings = _run_options(arguments)
    from hfrecipes.api.finetune import run

    result = run(arguments.recipe, resume=arguments.resume, **options, **settings)
    if arguments.json:
        show(to_json(result.metrics))
    elif ranks.is_main():
        if arguments.verbose and result.metrics["tuned"]:
            show(f"{display.run_tables(result.metrics)}\n")
        show(run_summary(RunFolder(result.path), program(), arguments.recipe, bool(arguments.push)))


def evaluate(arguments: Namespace) -> None:
    settings = (read_config(arguments.config)[1] if arguments.config else {}) | parse_pairs(arguments.settings)
    settings |= {"objective.constrained": False} if arguments.free else {}
    candidates = [_resolve(arguments, settings, model) for model in arguments.model or [None]]
    from hfrecipes.api.evaluation import evaluate

    found = evaluate(candidates, arguments.data, arguments.output)
    if arguments.json:
        show(to_json(found))
    else:
        show(display.ranking(found["models"]) if len(candidates) > 1 else display.scores(found))


def generate(arguments: Namespace) -> int:
    inputs = [word for word in arguments.inputs if not _GENERATE_SETTING.match(word)]
    settings = parse_pairs([word for word in arguments.inputs if _GENERATE_SETTING.match(word)])
    config = {key: guess(value) for key, value in parse_pairs(arguments.set).items()}
    check_generation(vars(arguments) | config)
    arguments.template = read_template(arguments.template)
    if arguments.engine and arguments.model:
        raise UserError("--engine and --model both name what to generate with. Give one of them.")
    if arguments.resume and not arguments.output:
        raise UserError("--resume goes on with a file. Name it with --output FILE.")
    resolved = _resolve(arguments, settings, arguments.model)
    from hfrecipes.api.generating import generate, generate_to_file
    from hfrecipes.generate.options import GenerationOptions

    names = GenerationOptions.__dataclass_fields__.keys() - {"config", "streamers"}
    options = GenerationOptions(config=config, **{name: getattr(arguments, name) for name in names})
    if arguments.engine:
        resolved = resolved.with_export(arguments.engine)
    if arguments.output:
        statuses = generate_to_file(
            resolved, inputs, arguments.data, options, arguments.output, resume=arguments.resume
        )
        show(
            f"Wrote {arguments.output}: " + ", ".join(f"{count:,} {status}" for status, count in statuses.items()) + "."
        )
        return 0
    alone = arguments.data is None and len(inputs) <= 1
    refusals = _print_generations(generate(resolved, inputs, arguments.data, options), arguments.json, alone)
    if refusals and arguments.data is None:  # In a bulk job, a refused row is a row with that status.
        raise UserError(f"Refused: {refusals[0].rstrip('.')}.")
    return 0


def _print_generations(generations: Iterable["Generation"], for_scripts: bool, alone: bool) -> list[str]:
    from hfrecipes.generate.bulk import as_json

    refusals = []
    for number, each in enumerate(generations):
        gap = "\n" if number else ""
        if each.status == "refused":
            refusals.append(each.note)
        if for_scripts:
            show(to_json(as_json(each)))
        elif not alone:
            show(gap + display.sample(each.input, each.output, each.status, each.note, each.confidence))
        elif each.status != "refused":
            show(gap + each.output)
            if said := remark(each.status, each.note, each.confidence):
                print(plain(f"[{said}]"), file=sys.stderr)
    return refusals


def audit(arguments: Namespace) -> None:
    record, resolved = RunFolder(arguments.run).read_record(), _resolve(arguments, {})
    from hfrecipes.api.audit import audit

    rows = audit(resolved, arguments.data, arguments.next, arguments.output)
    again = re.sub(r""" --data ('[^']*'|"[^"]*"|\S+)""", "", record.command)
    next_run = f"{program()} {again} --data {quoted(str(arguments.output))}"
    show(render("audit.txt", rows=rows, output=arguments.output, next_run=next_run, table=display.table).rstrip())


def push(arguments: Namespace) -> None:
    from hfrecipes.report.push import push_run

    options = {"public": arguments.public, "samples": arguments.samples, "exports": arguments.export}
    address = push_run(RunFolder(arguments.run), arguments.repo, **options)
    show(f"Pushed to {address}")
