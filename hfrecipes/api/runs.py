"""A finished run, as Python sees it."""

import html
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec

import datasets
from transformers.utils.logging import get_verbosity, set_tqdm_hook, set_verbosity

from hfrecipes import ranks
from hfrecipes.api.audit import AuditRow, audit
from hfrecipes.api.evaluation import evaluate
from hfrecipes.api.exporting import export
from hfrecipes.api.generating import open_generator
from hfrecipes.api.request import resolve
from hfrecipes.data.poems import read_template
from hfrecipes.generate.batches import Conversation, Generation, Generator
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.recipe.settings import flatten
from hfrecipes.report.brief import run_summary
from hfrecipes.report.push import push_run
from hfrecipes.runs.exports import Export
from hfrecipes.runs.folder import RunFolder
from hfrecipes.runs.writing import Json
from hfrecipes.serve.server import serve

logger = logging.getLogger("hfrecipes")

P = ParamSpec("P")


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Hides their load reports and bars, unless the logger has a handler: that program decides what is shown."""
    with ExitStack() as undo:
        if not logger.handlers:
            hook = set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
            undo.callback(set_tqdm_hook, hook)
            if get_verbosity() == logging.WARNING:  # Any other level was asked for.
                set_verbosity(logging.ERROR)
                undo.callback(set_verbosity, logging.WARNING)
            if not datasets.are_progress_bars_disabled():
                datasets.disable_progress_bars()
                undo.callback(datasets.enable_progress_bars)
        yield


def with_summary(train: Callable[P, "Run"]) -> Callable[P, "Run"]:
    """A script gets the summary on standard error, which a notebook would show in red."""

    @wraps(train)
    def run(*args: P.args, **options: P.kwargs) -> Run:
        with quiet_libraries():
            done = train(*args, **options)
        if ranks.is_main() and not logger.handlers:
            text = run_summary(RunFolder(done.path), None, "", bool(options.get("push")))
            print(text, file=sys.stdout if "ipykernel" in sys.modules else sys.stderr)
        return done

    return run


class Run:
    """A run folder. `generate` and `evaluate` execute its `recipe.py`, so open only runs that you trust."""

    def __init__(self, path: str | os.PathLike[str], *, trust_remote_code: bool = False) -> None:
        self._trust = {"model.trust_remote_code": True} if trust_remote_code else {}
        self.path = Path(path).expanduser()
        self._folder = RunFolder(self.path.absolute())
        self._folder.read_record()
        self._generators: dict[Path | None, Generator] = {}

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def _repr_html_(self) -> str | None:
        """In a frame of its own, so that the report and the notebook cannot restyle or script each other."""
        if not self._folder.report.exists():
            return None
        page = html.escape(self._folder.report.read_text(encoding="utf-8"))
        return f'<iframe sandbox srcdoc="{page}" title="Report" style="width:100%;height:720px;border:0"></iframe>'

    @property
    def metrics(self) -> Json:
        """The content of `metrics.json`."""
        return self._folder.read_metrics()

    def _generator(self, engine: str | os.PathLike[str] | None = None) -> Generator:
        key = Path(engine) if engine else None
        if key not in self._generators:
            resolved = resolve(self._folder.path, self._trust)
            self._generators[key] = open_generator(resolved.with_export(key) if key else resolved)
        return self._generators[key]

    @quiet_libraries()
    def generate(
        self, inputs: str | Mapping[str, Any] | Iterable[str | Mapping[str, Any]] = (), **options: Any
    ) -> list[Generation]:
        """Each sample for each input, in order. An input is text, as on the command line, or a dict of columns.

        The options are those of `hfrecipes generate`, and `config` is a dict of other `GenerationConfig` fields.
        """
        if hasattr(inputs, "to_dict") and hasattr(inputs, "iterrows"):  # A pandas frame iterates over its names.
            inputs = inputs.to_dict("records")
        options["template"] = read_template(options.get("template"))
        generator, chosen = self._generator(options.pop("engine", None)), GenerationOptions(**options)
        return generator.answers([inputs] if isinstance(inputs, str | Mapping) else list(inputs), chosen)

    @quiet_libraries()
    def chat(self, system: str | None = None, **options: Any) -> Conversation:
        """A new conversation. The options are those of `generate`."""
        generator = self._generator(options.pop("engine", None))
        conversation = Conversation(generator, GenerationOptions(**options), system)
        _ = generator.engine  # The first reply would load it with a bar.
        return conversation

    @quiet_libraries()
    def export(self, to: str, quantize: str | None = None) -> Export:
        """Write the model as `gguf`, `onnx` or `ctranslate2`, and score it in that engine."""
        self._generators = {key: each for key, each in self._generators.items() if key is None}
        return export(resolve(self._folder.path, self._trust), self._folder, to, quantize)

    def serve(self, host: str = "127.0.0.1", port: int = 8000, *, api_key: str | None = None, **options: Any) -> None:
        """Answer over HTTP until the process is told to stop. The options are the defaults of every request."""
        serve(self._generator(), self._folder.path.name, GenerationOptions(**options), host, port, api_key)

    @quiet_libraries()
    def evaluate(self, data: Any = None, *, model: str | None = None, **settings: Any) -> Json:
        """The metrics on all of `data`, by default the held-out rows, of the tuned model or of `model`."""
        return evaluate([resolve(self._folder.path, self._trust | flatten(settings), model)], data)

    @quiet_libraries()
    def audit(
        self, data: Any = None, *, next: int = 50, output: str | os.PathLike[str] | None = None
    ) -> list[AuditRow]:
        """A classifier's rows, by default those that it was given: the `next` to label, then the most suspect."""
        return audit(resolve(self._folder.path, self._trust), data, next, Path(output) if output else None)

    def push(self, repo: str, *, public: bool = False, samples: bool = False, export: str | Iterable[str] = ()) -> str:
        """Upload `model/` with its card, and return the repository's address. `samples` adds the run's to the card."""
        exports = [export] if isinstance(export, str) else list(export)
        return push_run(self._folder, repo, public=public, samples=samples, exports=exports)


def load(path: str | os.PathLike[str], *, trust_remote_code: bool = False) -> Run:
    """Open a run folder. `trust_remote_code` lets the Python files that come with its model run."""
    return Run(path, trust_remote_code=trust_remote_code)
