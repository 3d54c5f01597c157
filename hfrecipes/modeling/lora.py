"""Adds LoRA adapters to a model through peft, saves them, and merges them back."""

import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, inject_adapter_in_model
from peft.tuners.lora import Linear as LoraLinear
from peft.utils import ModulesToSaveWrapper
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hfrecipes.errors import RunFailed, UserError, own_failure
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.modeling.weights import ADAPTER_WEIGHTS, CLASSIFIER_CONFIG, restore_adapter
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
    allowed = {leaf for leaf in {_leaf(path) for path in layers} if _peft_adapts(model.config.model_type, leaf)}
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

    with ExitStack() as hooks, own_failure(model), torch.no_grad(), torch.random.fork_rng(devices=[]):
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(note))
        model(**few_tokens(model))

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
    ids = torch.arange(8, device=model.device)[None] + model.get_input_embeddings().weight.shape[0] // 4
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


@cache
def _peft_adapts(model_type: str, leaf: str) -> bool:
    """peft refuses some layers of some models, such as those that Mamba's kernels read as bare weights."""
    stand_in = nn.ModuleDict({leaf: nn.Linear(1, 1, device="meta")})
    stand_in.config = PreTrainedConfig(model_type=model_type)
    try:
        with torch.random.fork_rng(devices=[]):
            inject_adapter_in_model(LoraConfig(r=1, target_modules=[leaf]), stand_in)
    except ValueError as error:
        return "incompatible" not in str(error)
    return True


def lora_config(model: PreTrainedModel, spec: ModelSpec, lora: Lora, token_ids: Collection[int] = ()) -> LoraConfig:
    """`token_ids` get their own rows trained, as the user's new tokens do."""
    targets, rows = find_targets(model, spec.name, lora), sorted({*spec.new_token_ids, *token_ids})
    trained_rows: dict[str, list[int]] | None = None
    if rows:
        # A head with weights of its own must learn the tokens too, or it could never write them.
        layers = [model.get_input_embeddings(), model.get_output_embeddings()]
        layers = layers[:1] if layers[1] is None or layers[0].weight is layers[1].weight else layers
        trained_rows = {name: rows for name, module in model.named_modules() if module in layers}
    return LoraConfig(
        r=lora.r,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=list(targets.layers),
        target_parameters=targets.experts or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in targets.layers.values()),
        trainable_token_indices=trained_rows,
        modules_to_save=_trained_whole(model) or None,
        revision=spec.revision,
    )


def stored_config(folder: Path) -> LoraConfig:
    config = LoraConfig.from_pretrained(str(folder))
    config.inference_mode, config.base_model_name_or_path = False, None
    return config


def checkpoint_config(folder: Path) -> LoraConfig:
    """For the very layers that the checkpoint has weights for, also where peft has shortened their list."""
    config = stored_config(folder)
    if not config.target_parameters:
        names = (name.removeprefix("base_model.model.") for name in load_file(folder / ADAPTER_WEIGHTS))
        config.target_modules = {name.partition(".lora_A.")[0] for name in names if ".lora_A." in name}
    return config


class _AddsInPlace(LoraLinear):
    """peft makes three more tensors of the output's size, whose holes in a CPU's heap add 8% to the peak.

    Under autocast it also casts the input to fp32 and back, and keeps that copy for the backward pass.
    """

    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        up = self.lora_B["default"].weight
        is_one_precision = x.dtype == up.dtype or torch.is_autocast_enabled(x.device.type)
        is_sharded = type(up) is not nn.Parameter
        if not is_one_precision or is_sharded or self.disable_adapters or self.merged or args or kwargs:
            return super().forward(x, *args, **kwargs)
        flat = x.reshape(-1, x.shape[-1])
        output, down = self.base_layer(flat), self.lora_A["default"](flat)
        output = output.addmm_(down, up.T.to(down.dtype), alpha=self.scaling["default"])
        return output.view(*x.shape[:-1], len(up))


def add_adapters(model: PreTrainedModel, config: LoraConfig) -> Any:
    inputs, paths = few_tokens(model), set(config.target_modules)
    before = _logits(model, inputs)
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # Of tied weights, which merging checks.
            adapted = get_peft_model(model, config, revision=config.revision)
        # peft shortens the list. On loading, it would take a bare `up_proj` for a mixture's experts as well.
        config.target_modules = paths
        for wrapper in adapted.modules():
            if isinstance(wrapper, ModulesToSaveWrapper):  # peft copies a head in the frozen weights' dtype.
                wrapper.modules_to_save.float()
                wrapper.register_forward_pre_hook(_in_dtype_of_weights)
            elif type(wrapper) is LoraLinear and isinstance(wrapper.lora_dropout["default"], nn.Identity):
                wrapper.__class__ = _AddsInPlace
        after = _logits(adapted, inputs)
    except (AttributeError, TypeError, ValueError) as error:  # The model reads a layer in a way that peft's lacks.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise UserError(f"peft cannot adapt {type(model).__name__} ({cause}). Leave --lora out.") from error
    if _change(before, after) > _tolerance(model):  # As where an embedding does more than to look a row up.
        raise UserError(f"peft changes what {type(model).__name__} computes before any training. Leave --lora out.")
    return adapted


def _in_dtype_of_weights(wrapper: ModulesToSaveWrapper, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """That is fp32, unless FSDP has cast them for this pass."""
    return (inputs[0].to(next(wrapper.modules_to_save.parameters()).dtype), *inputs[1:])


def _logits(model: PreTrainedModel, inputs: dict[str, Tensor]) -> Tensor:
    # A head that is trained whole is fp32.
    mixed = torch.autocast(model.device.type, model.dtype) if model.dtype.itemsize == 2 else nullcontext()
    with torch.no_grad(), torch.random.fork_rng(devices=[]), mixed:
        return model(**inputs)[0].float()


def _change(before: Tensor, after: Tensor) -> float:
    return float((after - before).norm() / before.norm().clamp(min=1))


def _tolerance(model: PreTrainedModel) -> float:
    return 1e-3 if model.dtype == torch.float32 else 5e-2


def _trained_whole(model: PreTrainedModel) -> list[str]:
    """A head that predicts no tokens is small and usually new, so it is trained itself, with BERT's pooler."""
    if model.get_output_embeddings() is not None or model.base_model is model:
        return []
    heads = [name for name, child in model.named_children() if child is not model.base_model and [*child.parameters()]]
    if getattr(model.base_model, "pooler", None) is not None:
        heads.append("pooler")
    return heads


def save_adapter(model: PreTrainedModel, spec: ModelSpec, folder: Path) -> None:
    if spec.adapter:  # Its base is another with an adapter merged in, which has no name.
        model.active_peft_config.base_model_name_or_path = ""
    model.save_pretrained(folder, save_embedding_layers=False)
    spec.tokenizer.save_pretrained(folder)
    if type(base := model.get_base_model()).__name__.endswith("Classification"):
        # Under the name config.json, it would make transformers look for the base's weights in this folder.
        base.config.architectures = [type(base).__name__]
        base.config.to_json_file(folder / CLASSIFIER_CONFIG)


def merge_adapters(base: PreTrainedModel, adapter: Path) -> Any:
    """`base` with the saved adapter merged in, once each layer is seen to give what it gave with the adapter.

    Each merged layer is handed the very input that the adapted one had. In half precision, rounding would otherwise
    grow from layer to layer, until a good merge could not be told from a broken one.
    """
    inputs, tied = few_tokens(base), getattr(base.config, "tie_word_embeddings", False)
    layers = [path for path, module in base.named_modules() if list(module.parameters(recurse=False))]
    adapted_outputs: dict[str, deque[Tensor]] = defaultdict(deque)

    def record(path: str, output: Tensor) -> Tensor:
        adapted_outputs[path].append(output.clone())
        return output

    def compare(path: str, output: Tensor) -> Tensor:
        if not adapted_outputs[path]:  # peft's wrapper of a tied embedding goes round the layer.
            return output
        expected = adapted_outputs[path].popleft()
        error = _change(expected.float(), output.float())
        if not error <= _tolerance(base):
            raise RunFailed(f"Merging changed {path} by {error:.1%}. The adapter is whole, in {adapter}.")
        return expected.to(output.dtype)

    with torch.no_grad(), torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        model = get_peft_model(base, stored_config(adapter)).eval()
        restore_adapter(model, load_file(adapter / ADAPTER_WEIGHTS), str(adapter))
        with _passing_outputs(base, layers, record):
            record("the logits", _logits(model, inputs))
        merged = model.merge_and_unload()
        with _passing_outputs(merged, layers, compare):
            compare("the logits", _logits(merged, inputs))
    if tied:  # peft unties the config where the head shares its weight with a decoder's embeddings, as in T5Gemma.
        merged.config.tie_word_embeddings = True
    return merged.requires_grad_()


@contextmanager
def _passing_outputs(model: nn.Module, paths: list[str], through: Callable[[str, Tensor], Tensor]) -> Iterator[None]:
    def hook(path: str, module: nn.Module, inputs: Any, output: Any) -> Any:
        return through(path, output) if isinstance(output, Tensor) else output

    with ExitStack() as stack:
        for path in paths:
            stack.enter_context(model.get_submodule(path).register_forward_hook(partial(hook, path)))
        yield
