"""ELECTRA's generator and discriminator as one model to train. Each is exported as a plain folder of its own."""

import copy
import dataclasses
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoModelForMaskedLM,
    AutoModelForPreTraining,
    ElectraConfig,
    ElectraForMaskedLM,
    PreTrainedModel,
)

from hfrecipes.errors import UserError
from hfrecipes.modeling.loading import load_model
from hfrecipes.modeling.opening import open_model
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.recipe.spec import Pretrained
from hfrecipes.research.electra.scratch import SPREAD, attend_to_neighbours

_WORDS = "electra.embeddings.word_embeddings.weight"


class ElectraPair(PreTrainedModel):
    config_class = ElectraConfig
    _supports_sdpa = True
    supports_gradient_checkpointing = True

    def __init__(self, generator: Any, discriminator: Any, *, share: bool) -> None:
        super().__init__(discriminator.config)
        self.generator, self.discriminator = generator, discriminator
        # These name the copies that a checkpoint leaves out.
        self._tied_weights_keys = {"generator.generator_lm_head.weight": f"generator.{_WORDS}"}
        if share:
            generator.get_input_embeddings().weight = discriminator.get_input_embeddings().weight
            self._tied_weights_keys = dict.fromkeys(
                [*self._tied_weights_keys, f"generator.{_WORDS}"], f"discriminator.{_WORDS}"
            )
        generator.get_output_embeddings().weight = generator.get_input_embeddings().weight
        self.all_tied_weights_keys = dict(self._tied_weights_keys)

    @property
    def base_model(self) -> Any:
        return self.discriminator.electra

    def get_input_embeddings(self) -> Any:
        return self.discriminator.get_input_embeddings()

    def forward(self, **inputs: Any) -> Any:
        return self.discriminator(**inputs)


def load_pair(spec: ModelSpec, dtype: torch.dtype, generator_name: str | None, share: bool | None) -> ElectraPair:
    """`share` is by default whether the two were stored with the same word embeddings."""
    discriminator = load_model(AutoModelForPreTraining, spec, dtype)
    if spec.scratch_folder and not generator_name:
        return ElectraPair(
            _new_generator(discriminator.config).to(dtype), discriminator, share=share is not False
        ).eval()
    found = open_model(Pretrained(generator_name or _generator_beside(spec), trust_remote_code=spec.trust_remote_code))
    if (
        "ElectraForMaskedLM" not in (found.config.architectures or ())
        or found.config.vocab_size != spec.config.vocab_size
    ):
        raise UserError(
            f"{found.name} is no ELECTRA generator with the vocabulary of {spec.name}. Set objective.generator."
        )
    generator = load_model(AutoModelForMaskedLM, dataclasses.replace(found, tokenizer=spec.tokenizer), dtype)
    known = spec.config.vocab_size
    same = torch.equal(*(part.get_input_embeddings().weight[:known] for part in (generator, discriminator)))
    if share and not same:
        raise UserError(
            f"{found.name} and {spec.name} have different embeddings. Leave objective.share_embeddings out."
        )
    return ElectraPair(generator, discriminator, share=same if share is None else share).eval()


def _generator_beside(spec: ModelSpec) -> str:
    if spec.hub_id and "discriminator" in spec.hub_id:
        return spec.hub_id.replace("discriminator", "generator")
    if not spec.hub_id and (beside := Path(spec.location).resolve().parent / "generator").is_dir():
        return str(beside)
    raise UserError(f"There is no generator/ beside {spec.name}. Name its generator with objective.generator=NAME.")


def _new_generator(config: ElectraConfig) -> Any:
    """A quarter of the discriminator's width, as in the paper. A stronger one makes the task too hard."""
    config = copy.deepcopy(config)
    heads = max(1, config.num_attention_heads // 4)
    width = max(1, config.hidden_size // 4 // heads) * heads
    config.update({"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": heads})
    config.initializer_range = SPREAD
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        generator = ElectraForMaskedLM(config)
        attend_to_neighbours(generator.electra)
    return generator
