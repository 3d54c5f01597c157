"""Predict the masked tokens of a document."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from transformers import AutoModelForMaskedLM, PreTrainedModel

from hfrecipes.compute.batch import UNSCORED
from hfrecipes.compute.shapes import Shape
from hfrecipes.compute.tokens import TokenModel
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.generate.engine import Engine
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.generate.predictor import Prediction, Usage, refused
from hfrecipes.losses.base import Loss
from hfrecipes.losses.likelihood import Likelihood
from hfrecipes.modeling.kinds import require_kind
from hfrecipes.modeling.spec import ModelSpec, pieces
from hfrecipes.tasks.base import Task
from hfrecipes.tasks.encoding import Encoded, Example, collate, text_field
from hfrecipes.tasks.evaluator import OF_TOKENS, Evaluator
from hfrecipes.tasks.objective import Objective
from hfrecipes.tasks.windows import even_size, sliding_windows

MASK = "[MASK]"
"""What users type, whatever the model's own mask token is."""

_USAGE = """\
from transformers import pipeline

fill = pipeline("fill-mask", model=name)
print(fill({text!r})[0]["sequence"])
"""


@dataclass(frozen=True, kw_only=True)
class MaskedLM(Objective):
    """Reads the field `text`, and always reports `top5_accuracy`."""

    mask_share: float = 0.15
    whole_word: bool = False

    known_metrics: ClassVar[tuple[str, ...]] = ("top5_accuracy",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.mask_share <= 1:
            raise UserError(f"objective.mask_share must be above 0 and at most 1, not {self.mask_share}.")

    def model_class(self, spec: ModelSpec) -> Any:
        require_kind(spec, "masked", example="distilbert/distilbert-base-uncased")
        if spec.tokenizer.mask_token_id is None:
            raise UserError(f"The tokenizer of {spec.name} has no mask token. Set model.tokenizer to one that has.")
        return AutoModelForMaskedLM

    def build_loss(self, model: PreTrainedModel, *, sharded: bool = False) -> Loss:
        return Likelihood(TokenModel(model, Shape, sharded=sharded), top_k=5)

    def build_task(self, spec: ModelSpec) -> Task:
        return MaskFiller(self, spec, Evaluator(names=(*OF_TOKENS, "top5_accuracy")))


class MaskFiller(Task):
    settings: MaskedLM

    shown_as = "filled"

    def encode(self, row: Row, *, scoring: bool) -> Encoded[Example]:
        # Tokens with the same unit are masked together, and the special ones, at -1, never.
        ids, units = list[int](), list[int]()
        for text in pieces(text_field(row, "text")):
            encoded = self.spec.tokenizer_for(text)(text, add_special_tokens=False, verbose=False)
            own = encoded.word_ids() if self.settings.whole_word else range(len(encoded["input_ids"]))
            units += [len(ids) + unit for unit in own]
            ids += encoded["input_ids"]
        if not ids:
            return Encoded([], dropped="no tokens")
        before, after = self.spec.wrapping
        size = even_size(len(ids), self.window - len(before) - len(after))
        examples = []
        for read, _ in sliding_windows(len(ids), size, size):
            own_units = [-1] * len(before) + units[read.start : read.stop] + [-1] * len(after)
            examples.append(Example.of(before + ids[read.start : read.stop] + after, units=own_units))
        return Encoded(examples)

    def draw(self, example: Example, rng: random.Random) -> Example:
        return self.masked(example, rng, swap_share=0.1, keep_share=0.1)

    def masked(self, example: Example, rng: random.Random, *, swap_share: float, keep_share: float) -> Example:
        ids, tokenizer = example.input_ids, self.spec.tokenizer
        labels = [UNSCORED] * len(ids)
        units: dict[int, list[int]] = {}
        for position, unit in enumerate(example.features["units"]):
            if unit >= 0:
                units.setdefault(unit, []).append(position)
        # Rounding at random keeps the share right for short texts.
        left = max(1, int(self.settings.mask_share * sum(map(len, units.values())) + rng.random()))
        for positions in rng.sample(list(units.values()), len(units)):
            if left <= 0:
                break
            left -= len(positions)
            fate = rng.random()
            for position in positions:
                labels[position] = ids[position]
                if fate < 1 - keep_share - swap_share:
                    ids[position] = tokenizer.mask_token_id
                elif fate < 1 - keep_share:
                    ids[position] = rng.randrange(tokenizer.vocab_size)
        return Example.of(ids, labels)

    def predict(self, engine: Engine, rows: Sequence[Row], options: GenerationOptions) -> list[list[Prediction]]:
        """The first sample fills each mask with its likeliest token, the second with the next, and so on."""
        options.refuse_search("A masked model")
        spec, tokenizer = self.spec, self.spec.tokenizer
        pieces = [text_field(row, "text").replace(tokenizer.mask_token, MASK).split(MASK) for row in rows]
        prompts = [_with_masks(spec, parts) for parts in pieces]
        refusals = [_refusal(spec, parts, ids) for parts, ids in zip(pieces, prompts, strict=True)]
        results = [refused(reason, options) if reason else [] for reason in refusals]
        accepted = [at for at, reason in enumerate(refusals) if not reason]
        if not accepted:
            return results
        batch = collate([Example.of(prompts[at]) for at in accepted], spec.pad_id)
        for at, ids, scores in zip(accepted, batch["input_ids"], engine.in_torch().logits(batch), strict=True):
            scores = scores[ids == tokenizer.mask_token_id, : len(tokenizer)].float()
            scores[:, tokenizer.all_special_ids] = -math.inf
            for fills in scores.topk(options.samples).indices.T.tolist():
                words = [spec.detokenize([token]).strip().removeprefix("##") for token in fills]
                text = "".join(part + word for part, word in zip(pieces[at], [*words, ""], strict=True))
                results[at].append(Prediction(text))
        return results

    def sample_input(self, row: Row) -> Row:
        words = row["text"].split()[:30]
        if len(words) < 3:  # A script without spaces.
            return {"text": row["text"][:8] + MASK + row["text"][9:40]}
        longest = max(range(len(words)), key=lambda at: len(words[at]) if words[at].isalpha() else 0)
        return {"text": " ".join([*words[:longest], MASK, *words[longest + 1 :]])}

    def usage(self, made_up_row: Callable[[Row], Row]) -> Usage:
        text = f"{made_up_row({})['text']} was {self.spec.tokenizer.mask_token}."
        return Usage("fill-mask", _USAGE.format(text=text))


def _with_masks(spec: ModelSpec, parts: list[str]) -> list[int]:
    """The tokens of the texts with a mask between each two. No other special token is read in them."""
    if not any(map(spec.special_token.search, parts)):
        return list(spec.tokenizer(spec.tokenizer.mask_token.join(parts), verbose=False)["input_ids"])
    before, after = spec.wrapping
    ids = list(before)
    for part in parts[:-1]:
        ids += [*spec.tokenize(part.rstrip(" ")), spec.tokenizer.mask_token_id]
    return ids + spec.tokenize(parts[-1]) + after


def _refusal(spec: ModelSpec, parts: list[str], ids: list[int]) -> str | None:
    if len(parts) == 1:
        return f"the text has no {MASK} to fill"
    if spec.positions and len(ids) > spec.positions:
        return f"the text has {len(ids):,} tokens, and the model takes {spec.positions:,}"
    return None
