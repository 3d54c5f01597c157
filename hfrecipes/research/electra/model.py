"""ELECTRA's generator and discriminator as one model to train. Each is exported as a plain folder of its own."""

import copy
import dataclasses
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    AutoModelForMaskedLM,
    AutoModelForPreTraining,
    ElectraConfig,
    ElectraForMaskedLM,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from hfrecipes.errors import UserError
from hfrecipes.modeling.architectures import common_config
from hfrecipes.modeling.loading import load_model
from hfrecipes.modeling.opening import open_model
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.recipe.spec import Pretrained, Scratch

SPREAD = 0.09
"""Of the first weights. At the usual 0.02, a narrow feed-forward layer is all but linear and cannot combine tokens."""
_OFFSETS = (-1, 1, -2, 2)

_WORDS = "electra.embeddings.word_embeddings.weight"


# Starts an ELECTRA encoder off with heads that look at neighbouring tokens.
# From the usual start, a small discriminator stays at chance for thousands of steps: whether a token fits depends on
# its neighbours, and nothing draws attention to them until it already does.


def new_discriminator(scratch: Scratch, tokenizer: PreTrainedTokenizerBase) -> PreTrainedModel:
    config = ElectraConfig(
        **common_config(scratch, tokenizer),
        embedding_size=min(scratch.width, 128),
        intermediate_size=4 * scratch.width,
        initializer_range=SPREAD,
        hidden_dropout_prob=scratch.dropout,
        attention_probs_dropout_prob=0.0,
    )
    model = AutoModelForPreTraining.from_config(config)
    attend_to_neighbours(model.electra)
    return model


@torch.no_grad()
def attend_to_neighbours(body: PreTrainedModel) -> None:
    """The first dimensions hold the position as sinusoids, and each head's query turns them by its offset."""
    config, embeddings = body.config, body.embeddings
    size = config.hidden_size // config.num_attention_heads
    waves = min(8, size // 2, config.embedding_size // 8)
    kept, speeds = 2 * waves, 2.2 * 0.6 ** torch.arange(waves)
    angles = torch.arange(config.max_position_embeddings)[:, None] * speeds
    embeddings.position_embeddings.weight.zero_()[:, :kept] = 2.5 * SPREAD * torch.cat([angles.sin(), angles.cos()], 1)
    embeddings.word_embeddings.weight[:, :kept] = 0
    embeddings.token_type_embeddings.weight.zero_()
    if hasattr(body, "embeddings_project"):
        projection = nn.init.orthogonal_(body.embeddings_project.weight)
        projection[:kept], projection[:, :kept] = 0, 0
        projection[:kept, :kept] = torch.eye(kept)
    for depth, layer in enumerate(body.encoder.layer):
        query, key = (
            each.weight.mul_(0.2).unflatten(0, (-1, size))
            for each in (layer.attention.self.query, layer.attention.self.key)
        )
        for head in range(config.num_attention_heads):
            turn = speeds * _OFFSETS[(depth * config.num_attention_heads + head) % len(_OFFSETS)]
            cos, sin = turn.cos().diag(), turn.sin().diag()
            query[head, :kept, :kept] = 1.2 * torch.cat([torch.cat([cos, sin], 1), torch.cat([-sin, cos], 1)])
            key[head, :kept, :kept] = 1.2 * torch.eye(kept)
    config.initializer_range = 0.02  # For the heads that later recipes add.


class ElectraPair(PreTrainedModel):
    config_class = ElectraConfig
    _supports_sdpa = True
    supports_gradient_checkpointing = True

    def __init__(self, generator: PreTrainedModel, discriminator: PreTrainedModel, *, share: bool) -> None:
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
    def base_model(self) -> PreTrainedModel:
        return self.discriminator.electra

    def get_input_embeddings(self) -> nn.Module:
        return self.discriminator.get_input_embeddings()

    def forward(self, **inputs: Any) -> Any:
        return self.discriminator(**inputs)


def load_pair(spec: ModelSpec, dtype: torch.dtype, generator_name: str | None, share: bool | None) -> ElectraPair:
    """`share` is by default whether the two were stored with the same word embeddings."""
    discriminator = load_model(AutoModelForPreTraining, spec, dtype)
    if spec.scratch_folder and not generator_name:
        generator = _new_generator(discriminator.config).to(dtype)
        return ElectraPair(generator, discriminator, share=share is not False).eval()
    found = open_model(Pretrained(generator_name or _generator_beside(spec), trust_remote_code=spec.trust_remote_code))
    known = spec.config.vocab_size
    if "ElectraForMaskedLM" not in (found.config.architectures or ()) or found.config.vocab_size != known:
        raise UserError(
            f"{found.name} is no ELECTRA generator with the vocabulary of {spec.name}. Set objective.generator."
        )
    generator = load_model(AutoModelForMaskedLM, dataclasses.replace(found, tokenizer=spec.tokenizer), dtype)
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


def _new_generator(config: ElectraConfig) -> PreTrainedModel:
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
