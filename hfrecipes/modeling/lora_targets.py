"""Finds the layers of a model that LoRA should adapt."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hfrecipes.errors import UserError, own_failure
from hfrecipes.recipe.spec import Lora


@dataclass(frozen=True)
class Targets:
    layers: dict[str, nn.Module]
    experts: list[str]
    """Parameters that stack the weights of a mixture's experts."""


def candidates(model: PreTrainedModel, name: str, lora: Lora) -> Targets:
    """What the model's structure and `lora.targets` allow, which a model without weights can tell.

    The head is never a target, nor any other weight that is tied and would merge wrongly. Nor is a mixture's router.
    """
    head, in_body = model.get_output_embeddings(), set(model.base_model.modules())
    body = {path: module for path, module in model.named_modules() if module in in_body and module is not head}
    owners = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))
    layers = {
        path: module
        for path, module in body.items()
        if isinstance(module, nn.Linear | Conv1D)
        and owners[id(module.weight)] == 1
        and "pooler" not in path
        and not _is_router(model, path)
    }
    experts = [
        f"{path}.{leaf}"
        for path, module in body.items()
        for leaf, weight in module.named_parameters(recurse=False)
        if weight.ndim == 3 and "expert" in f"{path} {type(module).__name__}".lower()
    ]
    allowed = {leaf for leaf in {_leaf(path) for path in layers} if _peft_adapts(model, leaf)}
    paths = [path for path in layers if _leaf(path) in allowed] + experts
    for target in lora.targets:
        if not any(f".{path}".endswith(f".{target}") for path in paths):
            known = ", ".join(sorted({_leaf(path) for path in paths}))
            raise UserError(f"lora.targets: {name} has no layer '{target}' in its body to adapt. It has: {known}.")
    endings = tuple(f".{target}" for target in lora.targets) or ("",)
    chosen = {path for path in paths if f".{path}".endswith(endings)}
    if not chosen:
        raise UserError(f"{name} has no linear layer that LoRA can adapt. Leave --lora out.")
    experts = [path for path in experts if path in chosen]
    if experts and lora.dropout:
        raise UserError(
            f"peft has no dropout for the experts of {name}. Set lora.dropout=0, or name other lora.targets."
        )
    return Targets({path: module for path, module in layers.items() if path in chosen}, experts)


def find_targets(model: PreTrainedModel, name: str, lora: Lora) -> Targets:
    """The candidates that a text passes through. That leaves out a vision tower, and layers read as bare weights."""
    found, called = candidates(model, name, lora), set()

    def note(module: nn.Module, inputs: Any, output: Any) -> None:
        # A subclass that multiplies in groups has no place for an adapter's output.
        if not isinstance(module, nn.Linear) or getattr(output, "shape", [0])[-1] == module.out_features:
            called.add(module)

    hooks = [module.register_forward_hook(note) for module in model.modules()]
    try:
        with own_failure(model), torch.no_grad(), torch.random.fork_rng(devices=[]):
            model(**few_tokens(model))
    finally:
        for hook in hooks:
            hook.remove()

    def is_used(path: str) -> bool:
        block, expert, _ = path.partition(".expert")  # A few tokens do not reach every expert.
        return model.get_submodule(block if expert else path) in called

    layers = {path: module for path, module in found.layers.items() if is_used(path)}
    experts = [path for path in found.experts if is_used(path.rpartition(".")[0])]
    if not layers and not experts:
        raise UserError(f"No text passes through the layers of {name} that LoRA would adapt. Name other lora.targets.")
    return Targets(layers, experts)


def few_tokens(model: PreTrainedModel) -> dict[str, Tensor]:
    """From the middle of the vocabulary, since the ids that stand for images sit at its ends."""
    ids = torch.arange(8)[None] + model.get_input_embeddings().weight.shape[0] // 4
    if not model.config.is_encoder_decoder:
        return {"input_ids": ids}
    if isinstance(end := getattr(model.config, "eos_token_id", None), int):  # As classifiers, these look for it.
        ids[0, -1] = end
    return {"input_ids": ids, "decoder_input_ids": ids}


def _leaf(path: str) -> str:
    return path.rpartition(".")[2]


def _is_router(model: PreTrainedModel, path: str) -> bool:
    block, gate, _ = f"{path}.".rpartition(".gate.")
    beside_experts = bool(gate) and hasattr(model.get_submodule(block), "experts")
    return beside_experts or "router" in path


def _peft_adapts(model: PreTrainedModel, leaf: str) -> bool:
    """peft refuses some layers of some models, such as those that Mamba's kernels read as bare weights."""
    stand_in = nn.ModuleDict({leaf: nn.Linear(1, 1, device="meta")})
    stand_in.config = model.config
    try:
        with torch.random.fork_rng(devices=[]):
            inject_adapter_in_model(LoraConfig(r=1, target_modules=[leaf]), stand_in)
    except ValueError as error:
        return "incompatible" not in str(error)
    return True
