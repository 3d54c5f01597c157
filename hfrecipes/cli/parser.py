"""The commands and their flags."""

import argparse
import difflib
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

import shtab

from hfrecipes.cli import commands
from hfrecipes.terminal import plain

_DATA = "a file, a folder, a glob, `sample`, or a Hub data set as owner/name[:config]"
_MODEL = "a Hub id, a model folder or a run"
_SETTINGS = "TrainingArguments fields, and dotted keys such as data.limit=1000 or objective.max_length=256"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"Error: {plain(message)}. See `{self.prog} --help`.\n")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="hfrecipes",
        description="Fine-tuning recipes for Hugging Face models.",
        epilog="Start with: hfrecipes run keywords2text",
    )
    parser.add_argument("--version", action="version", version=f"hfrecipes {version('hfrecipes')}")
    shtab.add_argument_to(parser, "--completion", help="print a script that completes commands in this shell")
    listed = parser.add_subparsers(metavar="COMMAND")

    def command(name: str, handler: Callable[..., object], purpose: str, *aliases: str) -> argparse.ArgumentParser:
        added = listed.add_parser(name, help=purpose, description=purpose, aliases=aliases, allow_abbrev=False)
        added.add_argument("--verbose", action="store_true", help="also show the libraries' own warnings")
        added.set_defaults(handler=handler)
        if name in ("audit", "push", "export", "serve", "chat", "replay", "demo"):
            added.add_argument("run", metavar="RUN", type=Path)
        if name not in ("list", "copy", "push", "runs", "compare"):  # They open no model.
            added.add_argument(
                "--trust-remote-code", action="store_true", help="run the code that comes with the model"
            )
        return added

    command("list", commands.list_recipes, "show each recipe, its purpose and its columns")
    copy = command("copy", commands.copy, "write a recipe out for editing")
    copy.add_argument("recipe", metavar="RECIPE")
    copy.add_argument("file", metavar="FILE", nargs="?", type=Path, help="by default, my_RECIPE.py")
    _run_flags(command("run", commands.run, "score the base model, train, score again, export and show samples"))
    _run_flags(
        command(
            "check", commands.check, "describe the data, rehearse the run, and estimate its time, memory and disk space"
        )
    )
    _eval_flags(command("eval", commands.evaluate, "score a run, or any model under a recipe"))
    _generate_flags(
        command("generate", commands.generate, "use a model, on typed inputs or on a whole file", "predict")
    )
    audit = command(
        "audit", commands.audit, "say which of a classifier's rows to label next, and which may be mislabelled"
    )
    audit.add_argument("--data", metavar="D", help="the rows; by default those that the run was given")
    audit.add_argument("--next", metavar="N", type=int, default=50, help="how many unlabelled rows to ask for (50)")
    audit.add_argument("--output", metavar="FILE", type=Path, help="write every row to a .csv or .xlsx file")
    push = command("push", commands.push, "upload a run's model and card to the Hub")
    push.add_argument("repo", metavar="REPO", help="owner/name")
    push.add_argument("--public", action="store_true", help="make a new repository public; by default it is private")
    push.add_argument(
        "--samples", action="store_true", help="put the run's samples, which quote your data, on the card"
    )
    push.add_argument("--export", metavar="NAME", action="append", default=[], help="upload this export too")
    _shipping_commands(command)
    _experiment_commands(command)

    for action in (action for each in listed.choices.values() for action in each._actions):
        if action.metavar in ("D", "M", "DIR", "RUN", "RECIPE", "RUN|RECIPE") or "FILE" in str(action.metavar):
            vars(action)["complete"] = shtab.FILE

    if not argv or argv[0] not in listed.choices:
        parser.parse_args(argv)
        parser.print_help()
        parser.exit()
    # Settings and inputs may stand between flags, which argparse allows only for a parser with no subcommands.
    chosen = listed.choices[argv[0]]
    arguments, unknown = chosen.parse_known_intermixed_args(argv[1:])
    if unknown:
        chosen.error(_unknown_flag(unknown[0], chosen))
    return arguments


def _shipping_commands(command: Callable[..., argparse.ArgumentParser]) -> None:
    export = command("export", commands.export, "write the model for another engine, and score it there")
    export.add_argument("--to", required=True, choices=["gguf", "onnx", "ctranslate2"])
    export.add_argument("--quantize", metavar="Q", help="q8_0 or q4_k_m for GGUF, else int8")
    export.add_argument("--json", action="store_true", help="print one JSON object")
    serve = command("serve", commands.serve, "answer over HTTP: /predict, and OpenAI's chat API")
    serve.add_argument("--host", metavar="H", default="127.0.0.1", help="any but loopback needs an API key")
    serve.add_argument("--port", metavar="N", type=int, default=8000, help="0 takes a free one (8000)")
    serve.add_argument("--api-key", metavar="KEY", help="or set HFRECIPES_API_KEY, which other users cannot see")
    _confidence_flags(serve)
    chat = command("chat", commands.chat, "talk to a chat model in the terminal")
    chat.add_argument("--system", metavar="TEXT", help="the system message")
    chat.add_argument("--max-new-tokens", metavar="N", type=int)
    chat.add_argument("--temperature", metavar="T", type=float, help="sample; 0 takes the likeliest token")
    chat.add_argument("--seed", metavar="N", type=int, help="make sampling repeat")


def _experiment_commands(command: Callable[..., argparse.ArgumentParser]) -> None:
    runs = command("runs", commands.runs, "show every run as a row of a table")
    runs.add_argument("folder", metavar="DIR", nargs="?", type=Path, default=Path("runs"))
    compare = command("compare", commands.compare, "show the settings in which two runs differ, and which is better")
    compare.add_argument("first", metavar="RUN", type=Path)
    compare.add_argument("second", metavar="RUN", type=Path)
    compare.add_argument(
        "--output", metavar="FILE.html", type=Path, help="for their curves; by default in the second run"
    )
    replay = command("replay", commands.replay, "score each kept checkpoint after the fact")
    replay.add_argument("settings", metavar="key=value", nargs="*", default=[], help="such as objective.metrics=bleu")
    replay.add_argument("--data", metavar="D", help=f"{_DATA}; by default the held-out rows")
    sweep = command("sweep", commands.sweep, "make one run for each combination of key=a,b,c")
    _run_flags(sweep, push=False)
    demo = command("demo", commands.demo, "serve a local page for trying the model beside its base")
    demo.add_argument("--port", metavar="N", type=int, help="by default the first free one from 7860")
    for parser in (runs, compare, replay):
        parser.add_argument("--json", action="store_true", help="print JSON")
    for parser in (runs, sweep):
        parser.add_argument("--csv", action="store_true", help="print the table as CSV, with every metric")
        parser.add_argument("--sort", metavar="COLUMN", help="a metric or a setting; the lowest comes first")
        parser.add_argument("--reverse", action="store_true", help="the highest comes first")


def _unknown_flag(word: str, parser: argparse.ArgumentParser) -> str:
    flag = word.partition("=")[0]
    flags = [name for action in parser._actions for name in action.option_strings]
    if nearest := difflib.get_close_matches(flag, flags, n=1, cutoff=0.75):
        return f"there is no option {flag}: use {nearest[0]}"
    if flag.startswith("--"):
        return f"there is no option {flag}. A setting is written {flag[2:].replace('-', '_')}=VALUE, with no dashes"
    return f"unexpected argument '{word}'"


def _run_flags(parser: argparse.ArgumentParser, *, push: bool = True) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a bundled name, or a path to a .py file")
    parser.add_argument("settings", metavar="key=value", nargs="*", default=[], help=_SETTINGS)
    parser.add_argument("--data", metavar="D", help=f"{_DATA}; by default the recipe's sample")
    parser.add_argument("--eval-data", metavar="D", help="rows to evaluate on; by default some are held out of --data")
    parser.add_argument(
        "--test-data", metavar="D", help="rows for the final scores, apart from those that training sees"
    )
    parser.add_argument("--labels", metavar="a,b,c|FILE", help="a classifier's labels; a file may describe each")
    parser.add_argument("--unlabelled", metavar="D", help="inputs that have no answer")
    parser.add_argument("--model", metavar="M", help=_MODEL)
    parser.add_argument("--output", metavar="DIR", help="the run folder; by default a new one under runs/")
    parser.add_argument("--config", metavar="FILE.yaml", help="settings from a file, which the command line overrules")
    parser.add_argument("--lora", action="store_true", help="train adapters, which takes far less memory")
    parser.add_argument(
        "--qlora", action="store_true", help="train adapters on a base in four bits, which takes the least"
    )
    parser.add_argument("--teacher", metavar="M", help="a model, a run or a URL to answer the unlabelled rows")
    parser.add_argument("--minutes", metavar="N", help="the best model that so many minutes allow, judging included")
    parser.add_argument("--resume", action="store_true", help="go on from the run's last checkpoint")
    if push:
        parser.add_argument("--push", metavar="REPO", help="upload the model when it is done")
        parser.add_argument("--public", action="store_true", help="make a new repository public")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _eval_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="RUN|RECIPE")
    parser.add_argument("settings", metavar="key=value", nargs="*", default=[], help="such as objective.stride=1024")
    parser.add_argument(
        "--model", metavar="M", action="append", default=[], help=f"{_MODEL}; repeat it to rank several"
    )
    parser.add_argument("--output", metavar="FILE", type=Path, help="write each row's score, as .csv or .xlsx")
    parser.add_argument("--data", metavar="D", help=f"{_DATA}; all of it is scored; by default the held-out rows")
    parser.add_argument("--config", metavar="FILE.yaml", type=Path, help="settings from a file")
    parser.add_argument("--free", action="store_true", help="switch the recipe's constraint off")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _generate_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="RUN|RECIPE")
    parser.add_argument(
        "inputs", metavar="INPUT", nargs="*", default=[], help="an input, or a setting such as data.sheet=2"
    )
    parser.add_argument("--model", metavar="M", help=_MODEL)
    parser.add_argument("--engine", metavar="EXPORT", help="generate with one of the run's exports, such as onnx-int8")
    parser.add_argument("--data", metavar="D", help="a file of inputs; every column comes back beside its output")
    parser.add_argument("--output", metavar="FILE", type=Path, help="write a .csv, .tsv, .jsonl or .xlsx file")
    parser.add_argument("--resume", action="store_true", help="go on where --output ends")
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")
    parser.add_argument("--batch-size", metavar="N", type=int, default=16, help="inputs at a time (16)")
    search = parser.add_argument_group("search")
    search.add_argument("--samples", metavar="N", type=int, default=1, help="outputs for each input (1)")
    search.add_argument("--seed", metavar="N", type=int, help="make sampling repeat")
    search.add_argument("--max-new-tokens", metavar="N", type=int)
    search.add_argument("--temperature", metavar="T", type=float, help="sample; 0 takes the likeliest token")
    search.add_argument("--top-k", metavar="K", type=int)
    search.add_argument("--top-p", metavar="P", type=float)
    search.add_argument("--beams", metavar="N", type=int)
    search.add_argument("--set", metavar="KEY=VALUE", action="append", default=[], help="any GenerationConfig field")
    search.add_argument("--free", action="store_true", help="switch the recipe's constraint off")
    keywords = parser.add_argument_group("keywords and facts")
    keywords.add_argument("--avoid", metavar="WORDS", help="words or phrases that no output has, with commas between")
    keywords.add_argument("--words", metavar="N", help="the length of each output, as in 12 or 8-12")
    _confidence_flags(parser)
    verse = parser.add_argument_group("verse")
    verse.add_argument("--form", metavar="F", help="sonnet, quatrain, couplet, limerick, haiku, free:12, '8A 6B 8A 6B'")
    verse.add_argument("--template", metavar="T", help="text, or a file, in which each _ is left to the model")
    verse.add_argument("--start", metavar="TEXT", help="the poem's opening")


def _confidence_flags(parser: argparse.ArgumentParser) -> None:
    labels = parser.add_argument_group("classifiers")
    labels.add_argument("--min-confidence", metavar="P", type=float, help="mark less confident answers as unsure")
    labels.add_argument(
        "--precision", metavar="P", type=float, help="mark as many as it takes for this share of the others to be right"
    )
