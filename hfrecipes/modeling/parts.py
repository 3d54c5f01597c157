"""What pruning can take from a model: its weights, or its layers, feed-forward units and heads."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

_UNITS = ("intermediate_size", "hidden_dim", "ffn_dim", "n_inner")
_UNIT_STEP = 64
"""Matrix products are fastest at multiples of this."""


@dataclass(frozen=True)
class Width:
    """Something of which a config gives every layer the same number."""

    name: str
    count: int
    step: int
    fields: Mapping[str, int]
    """The config's fields, each with its value for one of them."""
    axes: Mapping[str, int]
    """The weights that they lie in, by their names within a layer, and along which dimension."""

    def grouped(self, weight: Tensor, axis: int) -> Tensor:
        """As (…, copies, count, size, …). A gate's units follow each other in one matrix, and a head has a size."""
        shape = (1, self.count, -1) if self.name == "heads" else (-1, self.count, 1)
        return weight.unflatten(axis, shape)

    def totals(self, values: Tensor, axis: int) -> Tensor:
        return self.grouped(values, axis).movedim(axis + 1, 0).flatten(1).sum(1)


@dataclass(frozen=True)
class Kept:
    layers: Sequence[int]
    within: Mapping[str, Tensor]
    """For a width's name, (all layers, kept) numbers."""


class Parts:
    """Which weights belong to a width is read off a second skeleton, whose config has one fewer."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.depth = model, getattr(model.config, "num_hidden_layers", 0)
        stacks = [
            name for name, each in model.named_modules() if isinstance(each, nn.ModuleList) and len(each) == self.depth
        ]
        is_one_stack = stacks and not model.config.is_encoder_decoder and model.config.get_text_config() is model.config
        self.stack = f"{stacks[0]}." if is_one_stack else None
        self.widths = [each for each in (self._units(), self._heads()) if each] if self.stack else []

    def _units(self) -> Width | None:
        config = self.model.config
        if not (field := next((name for name in _UNITS if hasattr(config, name)), None)):
            return None
        count = getattr(config, field) or 4 * config.hidden_size
        if not isinstance(count, int):
            return None
        step = max(1, count // 24)
        return self._width("feed-forward units", count, step // _UNIT_STEP * _UNIT_STEP or step, {field: 1})

    def _heads(self) -> Width | None:
        """Where the config has no `head_dim`, as BERT's has not, fewer heads are wider and save nothing."""
        config = self.model.config
        if not (vars(config).get("head_dim") and (groups := getattr(config, "num_key_value_heads", None))):
            return None
        fields = {"num_key_value_heads": 1, "num_attention_heads": config.num_attention_heads // groups}
        return self._width("heads", groups, 1, fields)

    def _width(self, name: str, count: int, step: int, fields: Mapping[str, int]) -> Width | None:
        if count < 2:
            return None
        config = copy.deepcopy(self.model.config)
        config.update({field: each * (count - 1) for field, each in fields.items()})
        with torch.device("meta"):
            fewer = type(self.model)(config).state_dict()
        axes = {
            self.split(key)[1]: axis
            for key, weight in self.model.state_dict().items()
            for axis in range(weight.ndim)
            if weight.shape[axis] != fewer[key].shape[axis]
        }
        return Width(name, count, step, fields, axes) if axes else None

    def split(self, key: str) -> tuple[int | None, str]:
        """A weight's layer, if it is in one, and its name there."""
        if not (self.stack and key.startswith(self.stack)):
            return None, key
        layer, _, rest = key.removeprefix(self.stack).partition(".")
        return int(layer), rest

    def config(self, kept: Kept) -> PreTrainedConfig:
        config = copy.deepcopy(self.model.config)
        for name, value in vars(config).items():
            if "layer" in name and isinstance(value, list) and len(value) == self.depth:
                vars(config)[name] = [value[at] for at in kept.layers]
        config.num_hidden_layers = len(kept.layers)
        for width in (each for each in self.widths if each.name in kept.within):
            config.update({field: each * kept.within[width.name].shape[1] for field, each in width.fields.items()})
        return config

    def keeping(self, kept: Kept) -> PreTrainedModel:
        weights = {}
        for key, weight in self.model.state_dict().items():
            layer, name = self.split(key)
            if layer is None:
                weights[key] = weight
            elif layer in kept.layers:
                for width in (each for each in self.widths if each.name in kept.within and name in each.axes):
                    axis, chosen = width.axes[name], kept.within[width.name][layer].to(weight.device)
                    weight = width.grouped(weight, axis).index_select(axis + 1, chosen).flatten(axis, axis + 2)
                weights[f"{self.stack}{kept.layers.index(layer)}.{name}"] = weight
        smaller = type(self.model).from_pretrained(
            None, config=self.config(kept), state_dict=weights, dtype=self.model.dtype
        )
        if self.model.can_generate():
            smaller.generation_config = self.model.generation_config
        return smaller.to(self.model.device).eval()

    def silenced(self, kept: Kept) -> PreTrainedModel:
        """A copy with zeros for the units and heads that are not kept, which must compute what `keeping` does."""
        model = copy.deepcopy(self.model)
        for key, weight in model.state_dict().items():
            layer, name = self.split(key)
            for width in (each for each in self.widths if each.name in kept.within and name in each.axes):
                gone = sorted(set(range(width.count)) - set(kept.within[width.name][layer].tolist()))
                axis = width.axes[name]
                width.grouped(weight, axis).index_fill_(axis + 1, torch.tensor(gone, device=weight.device), 0)
        return model


def prunable_weights(model: PreTrainedModel) -> list[Tensor]:
    """Those of the body's linear layers that are trained. Embeddings, the head, biases and norms stay dense."""
    head = model.get_output_embeddings()
    layers = (module for module in model.base_model.modules() if isinstance(module, nn.Linear | Conv1D))
    return [layer.weight for layer in layers if layer is not head and layer.weight.requires_grad]


def sparsity(model: PreTrainedModel) -> float:
    weights = prunable_weights(model)
    return 1 - sum(int(weight.count_nonzero()) for weight in weights) / sum(weight.numel() for weight in weights)
