"""Loads a model's weights, in one way for every command."""

import copy
import logging
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.activations import NewGELUActivation

from hfrecipes.errors import UserError
from hfrecipes.modeling import compat
from hfrecipes.modeling.architectures import ARCHITECTURES
from hfrecipes.modeling.fetching import explained
from hfrecipes.modeling.lora import merge_adapters
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.modeling.weights import has_tower

logger = logging.getLogger("hfrecipes")


def skeleton(auto_class: Any, spec: ModelSpec) -> Any:
    """The model's layers with no weights, to count and check before a download."""
    with explained(spec.name), torch.device("meta"):
        return auto_class.from_config(copy.deepcopy(spec.config), trust_remote_code=spec.trust_remote_code)


def stored_dtype(spec: ModelSpec) -> torch.dtype:
    """The dtype that the base model was published in, which its export keeps."""
    dtype = spec.config.dtype
    return getattr(torch, dtype) if isinstance(dtype, str) else dtype or torch.float32


def load_model(auto_class: Any, spec: ModelSpec, dtype: torch.dtype, *, announce: bool = False) -> Any:
    """The model on the CPU. Weights that the checkpoint lacks start the same on every load."""
    architecture = ARCHITECTURES.get(spec.config.model_type) if auto_class is AutoModelForCausalLM else None
    if architecture and architecture.causal_class:
        auto_class = architecture.causal_class
    with explained(spec.name), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model, report = auto_class.from_pretrained(
            spec.location,
            config=copy.deepcopy(spec.config),
            dtype=dtype,
            revision=spec.revision,  # Without a commit, transformers would ask the Hub to convert a pickled model.
            use_safetensors=True,
            trust_remote_code=spec.trust_remote_code,
            use_kernels=False,  # On a GPU, transformers would otherwise fetch code from the Hub and run it.
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # They are refused below, by name.
        )
        _check_report(model, spec, report, announce=announce)
        if len(spec.tokenizer) > model.get_input_embeddings().weight.shape[0]:
            model.resize_token_embeddings(len(spec.tokenizer))
        if spec.adapter:
            model = merge_adapters(model, spec.adapter)
        if spec.new_head:
            _reset_classifier(model)
    drawn = [name for name in report["missing_keys"] if name.endswith("weight")]
    if spec.new_head and dtype != torch.float32 and len(drawn) > 1:
        # A last layer may have been fitted on the new ones below it, for which torch 2.11 draws others in each dtype.
        exact = load_model(auto_class, spec, torch.float32).state_dict()
        model.load_state_dict({name: exact[name] for name in drawn}, strict=False)
    for name in architecture.unused_weights if architecture else ():
        model.get_parameter(name).requires_grad_(False)
    _hold_unsaved_weights(model)
    _fuse_gelu(model)
    return model.eval()


def _check_report(model: PreTrainedModel, spec: ModelSpec, report: dict[str, Any], *, announce: bool) -> None:
    """Only a head may start at random, and only if the files are those of a model with another head."""
    missing = sorted(report["missing_keys"])
    resized = sorted(name for name, *_ in report["mismatched_keys"])
    if spec.new_head or spec.adapter or type(model).__name__ not in (spec.config.architectures or ()):
        lost = [name for name in missing if _is_in_body(model, name)]
    else:
        lost = missing
    misfits = [name for name in resized if _is_in_body(model, name) or not (spec.new_head or spec.adapter)]
    fix = "Its config.json and its weights do not belong together: get it again, or choose another --model."
    if lost:
        raise UserError(f"{spec.name} lacks {len(lost)} of its weights, such as {lost[0]}. {fix}")
    if misfits:
        raise UserError(f"{spec.name} has {len(misfits)} weights of the wrong size, such as {misfits[0]}. {fix}")
    if not announce:
        return
    if spec.new_head:
        logger.info(f"{spec.name} gets a new head, which starts at random.")
    elif missing and not spec.adapter:
        logger.warning(f"{spec.name} lacks {len(missing)} weights, such as {missing[0]}. They start at random.")
    # Published files hold old buffers and other tasks' heads. A text model's vision tower is put back at its export.
    unused = sorted(name for name in report["unexpected_keys"] if name.endswith("weight") and _is_in_body(model, name))
    if unused and model.base_model is not model and not has_tower(spec.config):
        logger.warning(f"{spec.name} has {len(unused)} weights that its config has no place for, such as {unused[0]}.")


def _is_in_body(model: PreTrainedModel, name: str) -> bool:
    return (model.base_model is model or name.startswith(f"{model.base_model_prefix}.")) and "pooler" not in name


def _hold_unsaved_weights(model: PreTrainedModel) -> None:
    """Loading makes Marian's sinusoids trainable, and saving leaves them out, with whatever they had learned.

    They are not frozen, since a checkpoint's optimizer has a place for each trainable weight.
    """
    for name in compat.unsaved_weights(model):
        if name in dict(model.named_parameters()):
            owner = model.get_submodule(name.rpartition(".")[0])
            owner.register_forward_hook(lambda module, inputs, output: output.detach())


def without_dropout(model: PreTrainedModel) -> PreTrainedModel:
    for module in model.modules():
        for name in ("p",) if isinstance(module, nn.Dropout) else ("dropout", "attention_dropout"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)
    return model


def bare_model(model: PreTrainedModel) -> Any:
    """The transformers model inside a `PeftModel`, or the model itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def last_layer(model: PreTrainedModel) -> nn.Linear:
    """Under LoRA, the copy of it that is trained."""
    model = bare_model(model)
    in_body = set(model.base_model.modules())
    return [module for module in model.modules() if isinstance(module, nn.Linear) and module not in in_body][-1]


def _reset_classifier(model: PreTrainedModel) -> None:
    """A stored head of the right size has been loaded, though it was trained on other labels."""
    last = last_layer(model)
    last.weight.data = (0.02 * torch.randn(last.weight.shape)).to(last.weight)
    if last.bias is not None:
        nn.init.zeros_(last.bias)


def _fuse_gelu(model: nn.Module) -> None:
    """GPT-2 and flan-t5 spell tanh GELU out in eight operations, each kept for the backward pass."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is NewGELUActivation:
                setattr(parent, name, nn.GELU(approximate="tanh"))
