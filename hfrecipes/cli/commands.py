"""Each command: call the Python API, and print. The API is imported late, because it imports torch."""

import gc
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from hfrecipes import ranks
from hfrecipes.cli import display, experiments, shipping
from hfrecipes.cli.check_display import check_summary
from hfrecipes.cli.display import show
from hfrecipes.cli.process import quiet_libraries
from hfrecipes.data.templates import read_template
from hfrecipes.errors import UserError
from hfrecipes.escaping import plain
from hfrecipes.invocation import program, quoted
from hfrecipes.limits import check_generation
from hfrecipes.recipe import catalog
from hfrecipes.recipe.values import Settings, guess, parse_pairs, read_config
from hfrecipes.report.summary import remark
from hfrecipes.runs.folder import RunFolder
from hfrecipes.runs.writing import to_json

if TYPE_CHECKING:
    from hfrecipes.generate.batches import Generation

_GENERATE_SETTING = re.compile(r"((data|objective|model)\.[\w.]+|use_cpu)=")


def _check_target(target: str) -> None:
    if not RunFolder(Path(target)).exists():
        catalog.find_recipe(target)


def _list(arguments: Namespace) -> None:
    show(display.recipe_list([catalog.describe(name) for name in catalog.bundled_names()]))


def _copy(arguments: Namespace) -> None:
    path = catalog.copy_recipe(arguments.recipe, arguments.file)
    show(f"Wrote {path}. Edit it, then: {program()} run {quoted(path)}")


def _run_options(arguments: Namespace) -> tuple[Settings, Settings]:
    """The flags that `run` and `check` share, less `--resume`, and the settings."""
    settings = parse_pairs(arguments.settings)
    catalog.find_recipe(arguments.recipe)
    if arguments.config:  # So that a fault in it does not wait for torch.
        read_config(Path(arguments.config))
    names: tuple[str, ...] = ("data", "eval_data", "test_data", "model", "output", "config", "lora", "push", "public")
    names += ("qlora", "teacher", "trust_remote_code")
    for name in settings.keys() & {*names, "recipe", "resume"}:
        raise UserError(f"{name} is not a setting. Use the option --{name.replace('_', '-')}.")
    quiet_libraries()
    return {name: getattr(arguments, name) for name in names}, settings


def _check(arguments: Namespace) -> None:
    if arguments.resume:
        raise UserError("`check` rehearses a run from its start. Leave --resume out.")
    options, settings = _run_options(arguments)
    from hfrecipes.api.rehearsal import check
    from hfrecipes.api.request import gather_request

    found = check(gather_request(arguments.recipe, settings, **options))
    show(to_json(found.as_json()) if arguments.json else check_summary(found))


def _run(arguments: Namespace) -> None:
    options, settings = _run_options(arguments)
    from hfrecipes.api.finetune import run

    gc.freeze()  # The Trainer collects garbage several times, and need not walk the libraries for it.
    result = run(arguments.recipe, resume=arguments.resume, **options, **settings)
    if not ranks.is_main():
        return
    if arguments.json:
        show(to_json(result.metrics))
    else:
        show(display.run_summary(RunFolder(result.path), program(), arguments.recipe, bool(arguments.push)))


def _eval(arguments: Namespace) -> None:
    settings = (read_config(arguments.config)[1] if arguments.config else {}) | parse_pairs(arguments.settings)
    _check_target(arguments.target)
    quiet_libraries()
    from hfrecipes.api.ranking import rank
    from hfrecipes.api.resolving import resolve

    settings |= experiments.trust(arguments) | ({"objective.constrained": False} if arguments.free else {})
    candidates = [resolve(arguments.target, settings, model) for model in arguments.model or [None]]
    models = rank(candidates, arguments.data, arguments.output)
    if len(models) > 1:
        found = [each.as_json() for each in models]
        show(to_json({"models": found}) if arguments.json else display.ranking(found))
    else:
        metrics = {**models[0].metrics, "scoring": models[0].method}
        show(to_json(metrics) if arguments.json else display.scores(metrics))


def _generate(arguments: Namespace) -> int:
    inputs = [word for word in arguments.inputs if not _GENERATE_SETTING.match(word)]
    settings = parse_pairs([word for word in arguments.inputs if _GENERATE_SETTING.match(word)])
    config = {key: guess(value) for key, value in parse_pairs(arguments.set).items()}
    check_generation(vars(arguments) | config)
    arguments.template = read_template(arguments.template)
    _check_target(arguments.target)
    if arguments.engine and arguments.model:
        raise UserError("--engine and --model both name what to generate with. Give one of them.")
    if arguments.resume and not arguments.output:
        raise UserError("--resume goes on with a file. Name it with --output FILE.")
    quiet_libraries()
    from hfrecipes.api.generating import generate, generate_to_file
    from hfrecipes.api.resolving import resolve
    from hfrecipes.generate.options import GenerationOptions

    names = GenerationOptions.__dataclass_fields__.keys() - {"config"}
    options = GenerationOptions(config=config, **{name: getattr(arguments, name) for name in names})
    resolved = resolve(arguments.target, settings | experiments.trust(arguments), arguments.model)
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
    from hfrecipes.generate.output_file import as_json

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


def _audit(arguments: Namespace) -> None:
    record = RunFolder(arguments.run).read_record()
    quiet_libraries()
    from hfrecipes.api.audit import audit, write_audit
    from hfrecipes.api.resolving import resolve
    from hfrecipes.api.sheets import check_new_sheet, check_not_input

    resolved = resolve(arguments.run, experiments.trust(arguments))
    if arguments.output:
        check_new_sheet(arguments.output)
        check_not_input(arguments.output, arguments.data or record.data.location, resolved)
    suspects = audit(resolved, arguments.data)
    show(display.suspects(suspects))
    if arguments.output:
        write_audit(suspects, arguments.output)
        show(f"Wrote all {len(suspects):,} rows to {arguments.output}. Correct the labels there, and train on it.")
    else:
        show("For all rows, as a sheet to correct and train on, add --output FILE.xlsx")


def _push(arguments: Namespace) -> None:
    from hfrecipes.report.push import push_run

    options = {"public": arguments.public, "samples": arguments.samples, "exports": arguments.export}
    address = push_run(RunFolder(arguments.run), arguments.repo, **options)
    show(f"Pushed to {address}")


COMMANDS: dict[str, Callable[[Namespace], int | None]] = {
    "list": _list,
    "copy": _copy,
    "run": _run,
    "check": _check,
    "eval": _eval,
    "generate": _generate,
    "audit": _audit,
    "push": _push,
    "export": shipping.export,
    "serve": shipping.serve,
    "chat": shipping.chat,
    "runs": experiments.runs,
    "compare": experiments.compare,
    "replay": experiments.replay,
    "sweep": experiments.sweep,
    "demo": experiments.demo,
}
