"""What every format and its engine have in common."""

import logging
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import ClassVar, Literal

import torch
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerBase

from hfrecipes.errors import UserError
from hfrecipes.generate.engine import Engine, NeedsTorchModel, TorchEngine, end_ids
from hfrecipes.generate.fast.stepper import beyond_plain_search, completed
from hfrecipes.invocation import install_command
from hfrecipes.modeling.spec import ModelSpec

INT8_STEPS, INT8_WEIGHT_STEPS = 127, 63
"""Seven bits for the weights of a product, since the sums of eight overflow on a processor without VNNI."""

logger = logging.getLogger("hfrecipes")


class ExportEngine(Engine):
    """`spec` is that of the run's `model/`. All else is read from the export, so that it is on trial.

    `fallback` loads that model, for the rows that the export cannot answer. Without one, every answer is its own.
    """

    has_beams: ClassVar[bool] = True
    gives: Literal["tokens", "logits", "hidden_states"] = "tokens"

    def __init__(self, folder: Path, spec: ModelSpec, fallback: Callable[[], TorchEngine] | None = None) -> None:
        self.folder, self.spec, self._fallback = folder, spec, fallback
        self._torch_engine: TorchEngine | None = None

    def in_torch(self) -> TorchEngine:
        if not self._fallback:
            raise NeedsTorchModel
        if not self._torch_engine:
            logger.warning(
                f"{self.title} cannot steer each token, as this recipe's guarantee or its own code does. The rows that "
                "need that are written by the run's model/, so the guarantee holds. --free leaves all to the export."
            )
            self._torch_engine = self._fallback()
        return self._torch_engine

    @cached_property
    def generation_config(self) -> GenerationConfig:
        return GenerationConfig.from_pretrained(self.folder)

    @cached_property
    def _tokenizer(self) -> PreTrainedTokenizerBase:
        return AutoTokenizer.from_pretrained(self.folder, config=self.spec.config, trust_remote_code=False)

    def own_tokens(self, text: str) -> list[int]:
        return list(self._tokenizer(text, verbose=False)["input_ids"])

    def own_prompt(self, turns: list[dict[str, str]]) -> list[int]:
        """By its own chat template. Empty if it has none."""
        if not self._tokenizer.chat_template:
            return []
        return list(self._tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False))

    def stops_at(self, token: int) -> bool:
        return token in end_ids(self.generation_config)

    def close(self) -> None:
        """Ends whatever process it has started."""

    def _search(self, config: GenerationConfig, also: Collection[str] = ()) -> GenerationConfig:
        """The config filled in, unless it asks for more than plain search and `also`."""
        whole = completed(config, self.generation_config)
        if beyond := [name for name in beyond_plain_search(whole) if name not in also]:
            raise UserError(f"{self.title} has no setting {beyond[0]}. Leave it out, or leave --engine out.")
        return whole


class Format(ABC):
    name: ClassVar[str]
    """As in `--to`, and also the name of its extra."""
    sizes: ClassVar[tuple[str, ...]]
    """The largest first."""
    packages: ClassVar[tuple[str, ...]]
    engine: ClassVar[type[ExportEngine]]

    @abstractmethod
    def unfit(self, spec: ModelSpec) -> str | None:
        """Why it cannot hold this model."""

    @abstractmethod
    def write(self, spec: ModelSpec, size: str, folder: Path, *, chat: bool) -> None:
        """From the folder of `spec`. `chat` is whether the recipe prompts through the chat template."""

    def notes(self, spec: ModelSpec, *, chat: bool) -> list[str]:
        """What the model can do and the export cannot."""
        return []

    def check_installed(self) -> None:
        if missing := [name for name in self.packages if not find_spec(name)]:
            raise UserError(f"This needs {', '.join(missing)}: {install_command(self.name)}")


def architecture(spec: ModelSpec) -> str:
    return str((spec.config.architectures or [spec.config.model_type])[0])


def copy_settings(spec: ModelSpec, folder: Path) -> None:
    """The tokenizer, its template, the stop tokens and the config, but for any that the format has its own of."""
    for path in Path(spec.location).glob("[!.]*"):
        is_setting = ".safetensors" not in path.name and path.suffix not in (".md", ".svg")
        if path.is_file() and is_setting and not (folder / path.name).exists():
            shutil.copyfile(path, folder / path.name)


def next_seed() -> int:
    """For an engine's own sampler, so that it follows `--seed`."""
    return int(torch.randint(2**31 - 1, ()))
