"""Runs every check on every family, and writes the manual's table. With names or --draw, it only reports."""

import argparse
import logging
import multiprocessing
import os
import re
import sys
import tempfile
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", TRANSFORMERS_VERBOSITY="error", TQDM_DISABLE="1")

import transformers

from hfrecipes import UserError
from tests.conformance.checks import CHECKS, Trial
from tests.conformance.families import FAMILIES, Family, drawn, registered

MANUAL = Path(__file__).parents[2] / "docs" / "training.md"


@dataclass
class Outcome:
    family: Family
    summary: str = ""
    failures: list[str] = field(default_factory=list)


def try_family(family):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    logging.getLogger("hfrecipes").addHandler(logging.NullHandler())  # A run then prints no summary.
    outcome = Outcome(family)
    with tempfile.TemporaryDirectory() as folder:
        try:
            trial = Trial(family, Path(folder))
        except Exception:
            return Outcome(family, "no tiny model", [f"building it: {traceback.format_exc(limit=-2)}"])
        for check in [Trial.path, *CHECKS]:
            try:
                outcome.summary += check(trial) or ""
            except UserError as error:
                refusal = str(error).replace(str(trial.base), family.name)
                if check is Trial.path:
                    return Outcome(family, f"refused: {refusal}")
                if refusal.endswith("Leave --lora out."):
                    outcome.summary += "; --lora is refused"
                else:
                    outcome.failures.append(f"{check.__name__}: refused late: {refusal}")
            except Exception:
                outcome.failures.append(f"{check.__name__}: {traceback.format_exc(limit=-3)}")
    return outcome


def write_table(outcomes):
    groups = {}
    for each in outcomes:
        groups.setdefault((each.family.kind, each.summary), []).append(f"`{each.family.name}`")
    rows = [f"| {kind.capitalize()} | {', '.join(names)} | {path} |" for (kind, path), names in groups.items()]
    heading = f"These {len(outcomes)} families pass, with transformers {transformers.__version__}:"
    table = "\n".join([heading, "", "| Kind | Families | How a step runs |", "|---|---|---|", *rows])
    manual = MANUAL.read_text(encoding="utf-8")
    MANUAL.write_text(re.sub(r"These \d+ families pass.*\n\n(\|.*\n)+", table + "\n", manual), encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.conformance.report", description=__doc__)
    parser.add_argument("names", nargs="*", help="model types")
    parser.add_argument("--draw", type=int, help="this many other families from transformers' registry")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    known = {each.name: each for each in [*registered(), *FAMILIES]}
    chosen = drawn(arguments.draw, arguments.seed) if arguments.draw else [known[name] for name in arguments.names]
    outcomes = []
    with ProcessPoolExecutor(min(4, os.cpu_count()), multiprocessing.get_context("spawn")) as pool:
        for outcome in pool.map(try_family, chosen or FAMILIES):
            print(f"{'FAILED' if outcome.failures else 'ok':6} {outcome.family.name}: {outcome.summary}", flush=True)
            print("".join(f"  {failure}\n" for failure in outcome.failures), end="", flush=True)
            outcomes.append(outcome)
    if any(each.failures for each in outcomes):
        sys.exit(1)
    if not chosen:
        write_table(outcomes)


if __name__ == "__main__":
    main()
