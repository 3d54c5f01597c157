"""Predict each next token of a document."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hfrecipes.compute.batch import UNSCORED
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.generate.engine import Engine
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.generate.predictor import Prediction, Usage, continue_prompts
from hfrecipes.losses.base import safe_exp
from hfrecipes.modeling.kinds import causal_class, require_kind
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.recipe.settings import Settings
from hfrecipes.tasks.base import GenerativeTask, Task
from hfrecipes.tasks.encoding import Encoded, Example, changed_by_tokenizer, text_field
from hfrecipes.tasks.evaluator import OF_TOKENS, Evaluator
from hfrecipes.tasks.objective import GenerativeObjective
from hfrecipes.tasks.windows import even_size, sliding_windows

_CHECKED_CHARACTERS = 500
"""How much of each document is checked to decode back to itself."""

_USAGE = """\
from transformers import {auto_class}, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(name)
model = {auto_class}.from_pretrained(name)
inputs = tokenizer({text!r}, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs)[0], skip_special_tokens=True))
"""


@dataclass(frozen=True, kw_only=True)
class CausalLM(GenerativeObjective):
    """Reads the field `text`."""

    stride: int | None = None
    """The step between scoring windows. By default, half the window."""
    generation: Mapping[str, Any] = field(
        default_factory=lambda: {"do_sample": True, "temperature": 0.8, "top_p": 0.95}
    )

    known_metrics = ("bits_per_byte", "word_perplexity")

    def model_class(self, spec: ModelSpec) -> Any:
        require_kind(spec, "causal", example="HuggingFaceTB/SmolLM2-135M")
        return causal_class(spec)

    def short_run_defaults(self, spec: ModelSpec, rate: float) -> Settings:
        return {"freeze": 0.0, "dropout": False}

    def build_task(self, spec: ModelSpec) -> Task:
        window = self.window(spec)
        if self.stride is not None and not 1 <= self.stride <= window:
            raise UserError(f"objective.stride must be from 1 to the window, {window} (objective.max_length).")
        stride = self.stride or window // 2
        start = "".join(spec.tokenizer.convert_ids_to_tokens(spec.wrapping[0])) or None
        method = {"stride": stride, "start_token": start}
        return _Continuer(self, spec, _PerplexityEvaluator(self.metric_names, names=OF_TOKENS, method=method), stride)


@dataclass
class _Continuer(GenerativeTask):
    stride: int

    def encode(self, row: Row, *, scoring: bool) -> Encoded[Example]:
        spec, warnings = self.spec, []
        ids, start = spec.tokenize(text_field(row, "text")), spec.wrapping[0]
        if scoring:
            examples = _windows(ids, start, self.window, self.stride)
        else:
            examples = _training_windows([*ids, spec.end_id], start, self.window) if ids else []
            opening = row["text"][:_CHECKED_CHARACTERS]
            warnings = changed_by_tokenizer(opening, spec.detokenize(spec.tokenize(opening)))
        return Encoded(examples, dropped=None if examples else "too short to predict a token", warnings=warnings)

    def predict(self, engine: Engine, rows: Sequence[Row], options: GenerationOptions) -> list[list[Prediction]]:
        spec = self.spec
        # With nothing to go on, a model starts where the last document ended.
        texts = [row.get("source", row.get("text")) or "" for row in rows]
        prompts = [spec.wrapping[0] + spec.tokenize(text) or [spec.end_id] for text in texts]

        def read(at: int, ids: list[int]) -> Prediction:
            # Decoded alone, the continuation would lose its leading space under SentencePiece.
            return Prediction(spec.detokenize(prompts[at] + ids)[len(spec.detokenize(prompts[at])) :])

        results = continue_prompts(engine, dict(enumerate(prompts)), options, read)
        return [results[at] for at in range(len(rows))]

    def sample_input(self, row: Row) -> Row:
        """With its own line breaks, without which a model would go on in prose."""
        words = re.findall(r"\s*\S+", row["text"].lstrip()[:1000])[:8]
        return {"text": "".join(words)[: 80 if len(words) > 2 else 12]}

    def implied_inputs(self, options: GenerationOptions) -> list[Row]:
        return [{}]

    def usage(self, made_up_row: Callable[[Row], Row]) -> Usage:
        code = _USAGE.format(auto_class=self.auto_class.__name__, text=made_up_row({})["text"])
        return Usage("text-generation", code)


def _windows(ids: list[int], start: list[int], window: int, stride: int) -> list[Example]:
    """Windows that advance by `stride`. Each begins with the `start` tokens and is labelled on its new tokens only."""
    size = window - len(start)
    examples = []
    for read, own in sliding_windows(len(ids), size, min(stride, size)):
        first = own.start if start else max(own.start, read.start + 1)  # Nothing predicts a window's first token.
        if first < read.stop:
            labels = [UNSCORED] * (len(start) + first - read.start) + ids[first : read.stop]
            examples.append(Example.of(start + ids[read.start : read.stop], labels))
    return examples


def _training_windows(ids: list[int], start: list[int], window: int) -> list[Example]:
    """The fewest windows that label every token once, of even size so that the last is no stub."""
    overhead = len(start) or 1
    labelled = len(ids) if start else len(ids) - 1
    step = even_size(labelled, window - overhead)
    return _windows(ids, start, step + overhead, step)


@dataclass(frozen=True)
class _PerplexityEvaluator(Evaluator):
    """Per byte and per word, which compare across tokenizers."""

    of_text: Sequence[str]

    def other_metrics(self, rows: Iterable[Row], totals: Mapping[str, float]) -> dict[str, float]:
        size = words = 0
        for row in rows:
            size, words = size + len(row["text"].encode()), words + len(row["text"].split())
        nll = totals["nll"]
        values = {"bits_per_byte": nll / math.log(2) / size, "word_perplexity": safe_exp(nll / max(words, 1))}
        return {name: values[name] for name in self.of_text}
