"""Steps any model with the cache and the inputs that its own `generate` has prepared."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hfrecipes.modeling import compat


class LibraryStepper:
    def __init__(self, model: PreTrainedModel, input_ids: Tensor, model_kwargs: dict[str, Any]) -> None:
        self._model, self.input_ids, self._kwargs = model, input_ids, model_kwargs
        self.logits = self._forward(is_first=True)

    def step(self, parents: Tensor, tokens: Tensor) -> Tensor:
        following = compat.next_generation_inputs(self._model, self._outputs, self._kwargs)
        self._kwargs = {name: _select(name, value, parents) for name, value in following.items()}
        self.input_ids = torch.cat([self.input_ids[parents], tokens[:, None]], dim=1)
        return self._forward(is_first=False)

    def _forward(self, *, is_first: bool) -> Tensor:
        inputs = self._model.prepare_inputs_for_generation(
            self.input_ids, next_sequence_length=None if is_first else 1, is_first_iteration=is_first, **self._kwargs
        )
        self._outputs = self._model(**inputs, return_dict=True)
        return self._outputs.logits[:, -1].float()


def _select(name: str, value: Any, parents: Tensor) -> Any:
    """One of the model's arguments, with a row for each new sequence."""
    if isinstance(value, Tensor):
        return value[parents]
    if name == "encoder_outputs":
        return type(value)(last_hidden_state=value.last_hidden_state[parents])
    if hasattr(value, "reorder_cache"):
        value.reorder_cache(parents)
    return value
