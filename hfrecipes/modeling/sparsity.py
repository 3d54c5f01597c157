"""Which weights pruning may zero, and how many of them are zero."""

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D


def prunable_weights(model: PreTrainedModel) -> list[Tensor]:
    """Those of the body's linear layers that are trained. Embeddings, the head, biases and norms stay dense."""
    head = model.get_output_embeddings()
    layers = (module for module in model.base_model.modules() if isinstance(module, nn.Linear | Conv1D))
    return [layer.weight for layer in layers if layer is not head and layer.weight.requires_grad]


def sparsity(model: PreTrainedModel) -> float:
    weights = prunable_weights(model)
    return 1 - sum(int(weight.count_nonzero()) for weight in weights) / sum(weight.numel() for weight in weights)
