"""Adds LoRA adapters to a model through peft, and merges them back."""

from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.utils import ModulesToSaveWrapper
from torch import nn
from transformers.pytorch_utils import Conv1D

from hfrecipes.errors import RunFailed, UserError
from hfrecipes.models.spec import ModelSpec
from hfrecipes.recipe.spec import Lora


def add_adapters(model: Any, spec: ModelSpec, lora: Lora) -> Any:
    targets = target_layers(model, spec, lora)
    new_tokens: dict[str, list[int]] | None = None
    if spec.new_token_ids:
        # A head with weights of its own must learn the new tokens too, or it could never write them.
        layers = [model.get_input_embeddings(), model.get_output_embeddings()]
        layers = layers[:1] if layers[1] is None or layers[0].weight is layers[1].weight else layers
        new_tokens = {name: list(spec.new_token_ids) for name, module in model.named_modules() if module in layers}
    config = LoraConfig(
        r=lora.r,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=list(targets),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in targets.values()),
        trainable_token_indices=new_tokens,
        modules_to_save=_trained_whole(model) or None,
    )
    adapted = get_peft_model(model, config)
    for wrapper in adapted.modules():
        if isinstance(wrapper, ModulesToSaveWrapper):  # peft copies a head in the frozen weights' dtype.
            wrapper.modules_to_save.float()
            wrapper.register_forward_pre_hook(lambda _, inputs: (inputs[0].float(), *inputs[1:]))
    return adapted


def _trained_whole(model: Any) -> list[str]:
    """A head that predicts no tokens is small and usually new, so it is trained itself, with BERT's pooler."""
    if model.get_output_embeddings() is not None:
        return []
    heads = [name for name, child in model.named_children() if child is not model.base_model and [*child.parameters()]]
    return heads + ["pooler"] * (getattr(model.base_model, "pooler", None) is not None)


def target_layers(model: Any, spec: ModelSpec, lora: Lora) -> dict[str, nn.Module]:
    """Linear layers by name. The head is never one: tied to the embeddings, it would merge wrongly."""
    head = model.get_output_embeddings()
    in_body = set(model.base_model.modules())
    linear = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head and module in in_body and "pooler" not in name
    }
    for target in lora.targets:
        if not any(f".{name}".endswith(f".{target}") for name in linear):
            names = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
            raise UserError(f"lora.targets: {spec.name} has no layer '{target}' in its body. It has: {names}.")
    endings = tuple(f".{target}" for target in lora.targets) or ("",)
    return {name: module for name, module in linear.items() if f".{name}".endswith(endings)}


def merge_adapters(base: Any, adapter: Path) -> Any:
    """`base` with the saved adapter merged in, once its logits are seen to equal the adapter's."""
    model = PeftModel.from_pretrained(base, str(adapter), torch_device="cpu").eval()
    ids = torch.arange(8)[None] + base.get_input_embeddings().weight.shape[0] - 8  # The last ids: any new tokens.
    if base.config.is_encoder_decoder:  # As classifiers, these look for the end token.
        ids[0, 0] = base.config.eos_token_id
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if base.config.is_encoder_decoder else {})
    with torch.no_grad():
        before = model(**inputs).logits.float()
        merged = model.merge_and_unload()
        error = float((merged(**inputs).logits.float() - before).norm() / before.norm().clamp(min=1))
    if not error <= (1e-3 if merged.dtype == torch.float32 else 1e-1):
        raise RunFailed(f"Merging changed the logits by {error:.1%}. The adapter is whole, in {adapter}.")
    return merged
