"""A finished run, as Python sees it."""

import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from hfrecipes.api.audit import Suspect, audit
from hfrecipes.api.evaluation import evaluate
from hfrecipes.api.generating import open_generator
from hfrecipes.api.resolving import resolve
from hfrecipes.data.templates import read_template
from hfrecipes.generate.batches import Generation, Generator
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.recipe.values import flatten
from hfrecipes.report.push import push_run
from hfrecipes.runs import RunFolder
from hfrecipes.runs.writing import Json


class Run:
    """A run folder. `generate` and `evaluate` execute its `recipe.py`, so open only runs that you trust."""

    def __init__(self, path: str | os.PathLike[str], *, trust_remote_code: bool = False) -> None:
        self._trust = {"model.trust_remote_code": True} if trust_remote_code else {}
        self.path = Path(path).expanduser()
        self._folder = RunFolder(self.path.absolute())
        self._folder.read_record()

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def metrics(self) -> Json:
        """The content of `metrics.json`."""
        return self._folder.read_metrics()

    @cached_property
    def _generator(self) -> Generator:
        return open_generator(resolve(self._folder.path, self._trust))

    def generate(
        self, inputs: str | Mapping[str, Any] | Iterable[str | Mapping[str, Any]] = (), **options: Any
    ) -> list[Generation]:
        """Each sample for each input, in order. An input is text, as on the command line, or a dict of columns.

        The options are those of `hfrecipes generate`, and `config` is a dict of other `GenerationConfig` fields.
        """
        if hasattr(inputs, "to_dict") and hasattr(inputs, "iterrows"):  # A pandas frame iterates over its names.
            inputs = inputs.to_dict("records")
        options["template"] = read_template(options.get("template"))
        chosen = GenerationOptions(**options)
        requests = self._generator.requests([inputs] if isinstance(inputs, str | Mapping) else list(inputs), chosen)
        return [each for batch in self._generator.batches(requests, chosen) for each in batch]

    def evaluate(self, data: Any = None, *, model: str | None = None, **settings: Any) -> Json:
        """The metrics on all of `data`, by default the held-out rows, of the tuned model or of `model`."""
        return evaluate(resolve(self._folder.path, self._trust | flatten(settings), model), data)

    def audit(self, data: Any = None) -> list[Suspect]:
        """A classifier's labelled rows, by default those that it was given, with the most suspect label first."""
        return audit(resolve(self._folder.path, self._trust), data)

    def push(self, repo: str, *, public: bool = False, samples: bool = False) -> str:
        """Upload `model/` with its card, and return the repository's address. `samples` adds the run's to the card."""
        return push_run(self._folder, repo, public=public, samples=samples)


def load(path: str | os.PathLike[str], *, trust_remote_code: bool = False) -> Run:
    """Open a run folder. `trust_remote_code` lets the Python files that come with its model run."""
    return Run(path, trust_remote_code=trust_remote_code)
