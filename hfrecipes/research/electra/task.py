"""Tell which tokens of a document were replaced (Clark, Luong, Le and Manning, ICLR 2020)."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForPreTraining, PreTrainedModel

from hfrecipes.compute.batch import UNSCORED, Batch
from hfrecipes.compute.encoders import encoder_passes, packed_body
from hfrecipes.compute.head import position_metrics
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.generate.engine import Engine
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.generate.predictor import Prediction, Usage, refused
from hfrecipes.losses.base import Loss, Sums, safe_exp, sum_by_example
from hfrecipes.metrics.classification import auc
from hfrecipes.modeling.architectures import ARCHITECTURES, Architecture
from hfrecipes.modeling.kinds import require_kind, unfitting
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.research.electra.model import load_pair, new_discriminator
from hfrecipes.tasks.base import Task
from hfrecipes.tasks.encoding import Example, text_field
from hfrecipes.tasks.evaluator import Evaluator
from hfrecipes.tasks.lm.masked import MaskedLM, MaskFiller

NOISE_STEPS = 2**24
"""A batch's `noise` is a whole number below this for each token. Others are UNSCORED, and so is padding."""

_USAGE = """\
from transformers import AutoModelForPreTraining, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForPreTraining.from_pretrained(name)
inputs = tokenizer("The cook ate the table.", return_tensors="pt")
replaced = model(**inputs).logits[0].sigmoid().tolist()
print(" ".join(f"{token}={share:.2f}" for token, share in zip(inputs.tokens(), replaced)))
"""


ARCHITECTURES["electra"] = Architecture(new_discriminator)


class ReplacedTokenLoss(Loss):
    """The loss has two terms: the generator's over the masked tokens, and the discriminator's over all real ones."""

    def __init__(self, pair: PreTrainedModel, weights: tuple[float, float], temperature: float) -> None:
        self.pair, self.weights, self.temperature = pair, weights, temperature

    def _scored(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The masked tokens, and the real ones. A row with no label is a repeat that fills a batch."""
        masked = batch["labels"] != UNSCORED
        return masked, (batch["noise"] != UNSCORED) & batch["attention_mask"].bool() & masked.any(1, keepdim=True)

    def count(self, batch: Batch) -> Tensor:
        return torch.stack([scored.sum() for scored in self._scored(batch)])

    def passes(self, batch: Batch, token_budget: int) -> list[list[int]]:
        return encoder_passes(self.pair.base_model, batch["attention_mask"].sum(1).tolist(), token_budget)

    def sums(self, batch: Batch, label_smoothing: float = 0.0) -> Sums:
        generator, discriminator = self.pair.generator, self.pair.discriminator
        (masked, real), mask = self._scored(batch), batch["attention_mask"]
        originals = batch["labels"][masked]
        with packed_body(generator.electra):
            states = generator.electra(batch["input_ids"], attention_mask=mask).last_hidden_state[masked]
        logits = generator.generator_lm_head(generator.generator_predictions(states)).float()
        filling = position_metrics(logits.log_softmax(1), originals, label_smoothing, top_k=None)

        fills = self._sample(logits.detach(), batch["noise"][masked])
        replaced = masked.masked_scatter(masked, fills != originals)
        with packed_body(discriminator.electra):
            states = discriminator.electra(batch["input_ids"].masked_scatter(masked, fills), attention_mask=mask)[0]
        scores, truth = discriminator.discriminator_predictions(states[real]).float(), replaced[real]
        loss = functional.binary_cross_entropy_with_logits(scores, truth.float(), reduction="none")
        said = scores > 0
        detecting = {"discriminator_loss": loss, "discriminator_accuracy": said == truth, "said": said}
        detecting |= {"replaced": truth, "baseline_discriminator_accuracy": ~truth}  # Always answering "original".

        size = len(mask)
        filled = sum_by_example(filling, torch.nonzero(masked)[:, 0], size)
        examples = sum_by_example(detecting | {"caught": said & truth}, torch.nonzero(real)[:, 0], size)
        examples |= {f"generator_{name}": values for name, values in filled.items()}
        blank = torch.full(real.shape, torch.nan, device=real.device)
        details = {
            "score": blank.masked_scatter(real, scores.detach()),
            "truth": blank.masked_scatter(real, truth.float()),
        }
        terms = torch.stack([self.weights[0] * filling["loss"].sum(), self.weights[1] * loss.sum()])
        return Sums(terms, examples, details)

    def _sample(self, logits: Tensor, noise: Tensor) -> Tensor:
        """By the inverse of the cumulative distribution, so that one number from the example decides each token."""
        if not self.temperature:
            return logits.argmax(1)
        cumulative = (logits / self.temperature).softmax(1).cumsum(1)
        point = (noise[:, None] + 0.5) / NOISE_STEPS * cumulative[:, -1:]
        return torch.searchsorted(cumulative, point)[:, 0].clamp(max=logits.shape[1] - 1)

    def metrics(self, totals: Mapping[str, float], details: Mapping[str, Tensor]) -> dict[str, float]:
        def share(part: str, whole: str) -> float:
            return totals[part] / totals[whole] if totals[whole] else 0.0

        losses = share("generator_loss", "generator_count"), share("discriminator_loss", "count")
        metrics = {
            "loss": self.weights[0] * losses[0] + self.weights[1] * losses[1],
            "perplexity": safe_exp(share("generator_nll", "generator_count")),
            "accuracy": share("discriminator_accuracy", "count"),
            "generator_loss": losses[0],
            "generator_accuracy": share("generator_accuracy", "generator_count"),
            "discriminator_loss": losses[1],
            "discriminator_accuracy": share("discriminator_accuracy", "count"),
            "discriminator_precision": share("caught", "said"),
            "discriminator_recall": share("caught", "replaced"),
            "baseline_discriminator_accuracy": share("baseline_discriminator_accuracy", "count"),
        }
        if details and len(details["score"]) == len(details["truth"]):
            metrics["discriminator_auc"] = auc(details["score"].numpy(), details["truth"].numpy() > 0)
        return metrics


@dataclass(frozen=True, kw_only=True)
class ReplacedTokens(MaskedLM):
    """Reads the field `text`. The model is the discriminator."""

    generator_weight: float = 1.0
    discriminator_weight: float = 50.0
    temperature: float = 1.0
    """Of the generator's sampling. 0 takes its likeliest token."""
    share_embeddings: bool | None = None
    """By default a new pair shares its word embeddings, and a stored pair goes on as it was."""
    generator: str | None = None
    """By default, the run's `generator/`, or a Hub id with `generator` in place of `discriminator`."""

    known_metrics = ()
    without_lora = "it pre-trains two models whole"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("generator_weight", "discriminator_weight", "temperature"):
            if getattr(self, name) < 0:
                raise UserError(f"objective.{name} cannot be negative.")

    def model_class(self, spec: ModelSpec) -> Any:
        require_kind(spec, "electra")
        if "ElectraForPreTraining" not in (spec.config.architectures or ()):
            raise unfitting(spec, "needs its discriminator, with the head that it was pre-trained with", None)
        return AutoModelForPreTraining

    def build_loss(self, model: PreTrainedModel, *, sharded: bool = False) -> Loss:
        return ReplacedTokenLoss(model, (self.generator_weight, self.discriminator_weight), self.temperature)

    def build_task(self, spec: ModelSpec) -> Task:
        of_discriminator = (f"discriminator_{name}" for name in ("loss", "auc", "accuracy", "precision", "recall"))
        names = (*of_discriminator, "generator_loss", "generator_accuracy", "loss", "perplexity", "accuracy")
        method = {"temperature": self.temperature, "baseline": 'always answering "original"'}
        return _Spotter(self, spec, Evaluator(names=names, method=method))


class _Spotter(MaskFiller):
    settings: ReplacedTokens

    takes_teacher = False
    shown_as = "text"  # type: ignore[assignment]

    def load(self, dtype: torch.dtype, *, announce: bool = False) -> PreTrainedModel:
        # A run's own export comes with its own generator, whichever the run started from.
        exported = getattr(self.spec.config, "exported_with_generator", False) and not self.spec.hub_id
        return load_pair(
            self.spec, dtype, None if exported else self.settings.generator, self.settings.share_embeddings
        )

    def exports(self, model: PreTrainedModel) -> dict[str, PreTrainedModel]:
        model.discriminator.config.exported_with_generator = True
        return {"model": model.discriminator, "generator": model.generator}

    def draw(self, example: Example, rng: random.Random) -> Example:
        """As in the paper, 85% of the chosen tokens become the mask token, and the rest stay."""
        noise = [rng.randrange(NOISE_STEPS) if unit >= 0 else UNSCORED for unit in example.features["units"]]
        masked = self.masked(example, rng, swap_share=0, keep_share=0.15)
        return Example.of(masked.input_ids, masked.labels, noise=noise)

    def predict(self, engine: Engine, rows: Sequence[Row], options: GenerationOptions) -> list[list[Prediction]]:
        """The text, with brackets around each token that is more likely replaced than not."""
        options.refuse_search("A discriminator", samples=False)
        results = []
        for row in rows:
            text = text_field(row, "text")
            encoded = engine.spec.tokenizer_for(text)(text, return_offsets_mapping=True, verbose=False)
            if len(encoded["input_ids"]) > (engine.spec.positions or 0):
                results.append(refused(engine.too_long(encoded["input_ids"]), options))
                continue
            shares = engine.in_torch().logits({"input_ids": torch.tensor([encoded["input_ids"]])})[0].sigmoid()
            results.append([_marked(text, list(zip(encoded["offset_mapping"], shares.tolist(), strict=True)))])
        return results

    def sample_input(self, row: Row) -> Row:
        return {"text": " ".join(row["text"].split()[:20])[:140]}

    def usage(self, made_up_row: Callable[[Row], Row]) -> Usage:
        return Usage("feature-extraction", _USAGE)


def _marked(text: str, tokens: list[tuple[tuple[int, int], float]]) -> Prediction:
    spans = [
        (end - len(text[start:end].lstrip()), end, share) for (start, end), share in tokens if text[start:end].strip()
    ]
    pieces, done = [], 0
    for start, end, share in spans:
        if share > 0.5 and start >= done:  # The bytes of one character can be several tokens.
            pieces.append(f"{text[done:start]}[{text[start:end]}]")
            done = end
    start, end, share = max(spans, key=lambda span: span[2], default=(0, 0, 0.0))
    return Prediction("".join(pieces) + text[done:], note=f'likeliest to be replaced: "{text[start:end]}", {share:.2f}')
