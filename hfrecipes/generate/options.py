"""The options of one call of `generate`, and the `GenerationConfig` that they come to."""

import copy
import difflib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from transformers import GenerationConfig

from hfrecipes.errors import UserError
from hfrecipes.language.keywords import Restrictions
from hfrecipes.limits import check_generation

DEFAULT_NEW_TOKENS = 128
_GREEDY_BELOW = 1e-5  # Logits overflow when they are divided by a temperature near 0.
_OWNED = ("num_return_sequences", "return_dict_in_generate", "max_length")
_TOKEN_FIELDS = ("bos_token_id", "decoder_start_token_id", "forced_bos_token_id", "suppress_tokens")


@dataclass
class Streamer:
    """Passes one input's output on as it grows. A predictor that cannot write piece by piece ignores it."""

    on_text: Callable[[str], None] | None = None
    stops: Sequence[str] = ()
    has_left: bool = False
    tokens: tuple[int, int] | None = None
    """In the prompt and in the output, where the predictor has told them."""
    _sent: str = ""

    def hear(self, read: Callable[[], str]) -> bool:
        """`read` gives the output so far. Returns whether that is enough."""
        if self.has_left or not (self.on_text or self.stops):
            return self.has_left
        text, stopped = self._until_stop(read())
        text = text.rstrip("\ufffd")  # The first bytes of a character.
        begun = (size for stop in self.stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
        self._send(text[: len(text) - max(begun, default=0)])
        return stopped

    def finish(self, output: str) -> tuple[str, bool]:
        """Passes on the rest. Returns the output up to any stop text, and whether it had one."""
        text, stopped = self._until_stop(output)
        self._send(text)
        return text, stopped

    def _until_stop(self, text: str) -> tuple[str, bool]:
        end = min((at for stop in self.stops if (at := text.find(stop)) >= 0), default=None)
        return text[:end], end is not None

    def _send(self, text: str) -> None:
        if self.on_text and len(text) > len(self._sent) and text.startswith(self._sent):
            self.on_text(text[len(self._sent) :])
            self._sent = text


@dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    samples: int = 1
    seed: int | None = None
    max_new_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    beams: int | None = None
    config: Mapping[str, Any] = field(default_factory=dict)
    """Any other `GenerationConfig` field."""
    batch_size: int = 16
    form: str | None = None
    template: str | None = None
    start: str | None = None
    free: bool = False
    min_confidence: float | None = None
    precision: float | None = None
    avoid: str | Sequence[str] | None = None
    """Words or phrases, as a list or with commas between them."""
    words: str | int | tuple[int, int] | None = None
    streamers: Sequence[Streamer] = field(default=(), compare=False, repr=False)
    """None, or one for each input."""

    def __post_init__(self) -> None:
        least = {"samples": 1, "max_new_tokens": 1, "beams": 1, "batch_size": 1, "temperature": 0, "top_k": 0}
        for name, bound in least.items():
            if (value := getattr(self, name)) is not None and not value >= bound:
                raise UserError(f"--{name.replace('_', '-')} must be at least {bound}, not {value}.")
        check_generation(vars(self))
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UserError(f"--top-p must be above 0 and at most 1, not {self.top_p}.")
        for flag, share in (("--min-confidence", self.min_confidence), ("--precision", self.precision)):
            if share is not None and not 0 <= share <= 1:
                raise UserError(f"{flag} is a share from 0 to 1, such as 0.95, and not {share:g}.")
        if self.min_confidence is not None and self.precision is not None:
            raise UserError("--min-confidence and --precision both set which answers are unsure. Give one of them.")
        check_generation_fields(self.config, "--set ")
        if self.restrictions and self.free:
            raise UserError("--avoid and --words are kept by the constraint, which --free switches off.")

    @property
    def restrictions(self) -> Restrictions:
        avoid = re.split("[,，、;\n]", self.avoid) if isinstance(self.avoid, str) else self.avoid or ()
        return Restrictions(avoid=tuple(filter(None, map(str.strip, avoid))), words=self.words)

    @property
    def limits_tokens(self) -> bool:
        """Whether the user has set the most new tokens, so that no constraint may ask for more."""
        return bool(self.max_new_tokens) or "max_new_tokens" in self.config

    def refuse_search(self, model: str, *, samples: bool = True) -> None:
        """For a model that writes no text. `samples` is whether it can give a second-best answer."""
        allowed = GenerationOptions(samples=self.samples if samples else 1, seed=self.seed, batch_size=self.batch_size)
        if replace(self, min_confidence=None, precision=None) != allowed:
            takes = "--samples and --batch-size" if samples else "--batch-size"
            raise UserError(f"{model} does not search or sample. It takes only {takes}.")

    def resolve(self, defaults: GenerationConfig) -> GenerationConfig:
        """The model's defaults under these options. Asking for a way of sampling, or for several samples, samples."""
        sampling = {name: getattr(self, name) for name in ("temperature", "top_k", "top_p")}
        given: dict[str, Any] = {name: value for name, value in sampling.items() if value is not None}
        if self.temperature is not None and self.temperature < _GREEDY_BELOW:
            given = {"do_sample": False, "num_beams": self.beams or 1}
        elif given or self.beams or self.samples > 1:
            given |= {"do_sample": bool(given) or not self.beams, "num_beams": self.beams or 1}
        given |= {"max_new_tokens": self.max_new_tokens or defaults.max_new_tokens or DEFAULT_NEW_TOKENS}
        config = copy.deepcopy(defaults)
        for name, value in {**given, **self.config}.items():
            setattr(config, name, value)
        config.num_beams = config.num_beams or 1
        if self.samples > config.num_beams and (config.num_beams > 1 or not config.do_sample):
            raise UserError(f"--samples {self.samples} needs as many --beams, or a --temperature above 0 and no beams.")
        config.num_return_sequences = self.samples
        try:
            config.validate()
        except ValueError as error:
            raise UserError(f"These generation settings do not work: {error}") from error
        return config


def output_budget(longest_label: int) -> int:
    """A `max_new_tokens` that is a quarter more than the longest training target."""
    return longest_label + longest_label // 4 + 8


def check_generation_fields(fields: Mapping[str, Any], prefix: str) -> None:
    known = [name for name in vars(GenerationConfig()) if not name.startswith("_")]
    check_generation(fields)
    for name, value in fields.items():
        if name in _OWNED:
            raise UserError(
                f"{prefix}{name} cannot be set. Use --samples for more outputs, --max-new-tokens for length."
            )
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
            raise UserError(f"{prefix}{name} is not a GenerationConfig field. Did you mean {nearest}?")
        if isinstance(value, str) and name not in ("cache_implementation", "early_stopping", "stop_strings"):
            raise UserError(f"{prefix}{name}={value} is not valid: it takes a number, true, false or a JSON list.")


def task_generation_config(
    current: GenerationConfig, end_ids: list[int], pad_id: int, preset: Mapping[str, Any]
) -> GenerationConfig:
    """The base model's special tokens and length, and none of the search that its own task wanted."""
    known = current.eos_token_id if isinstance(current.eos_token_id, list) else [current.eos_token_id]
    ends = list(dict.fromkeys([*end_ids, *(token for token in known if token is not None)]))
    kept = {name: getattr(current, name, None) for name in _TOKEN_FIELDS}
    fields = {"max_new_tokens": current.max_new_tokens or DEFAULT_NEW_TOKENS, **kept, **preset}
    # Saving refuses a config with settings that its kind of search would not use.
    unused = []
    if not fields.get("do_sample"):
        unused += ["temperature", "top_k", "top_p", "min_p", "typical_p"]
    if fields.get("num_beams", 1) == 1:
        unused += ["length_penalty", "early_stopping"]
    fields = {"eos_token_id": ends, "pad_token_id": pad_id} | {k: v for k, v in fields.items() if k not in unused}
    return GenerationConfig(**fields)
