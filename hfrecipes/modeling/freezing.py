"""Leaves a model's lowest layers as they are, so that a step has no gradient or optimizer state for them."""

import itertools

from transformers import GradientCheckpointingLayer, PreTrainedModel


def freeze_lowest(model: PreTrainedModel, share: float, *, trains_vocabulary: bool) -> None:
    """This share of the layers, an encoder's first, and the weights of the vocabulary at both ends."""
    if layers := [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]:
        first_trained = next(layers[int(share * len(layers))].parameters())
        for weight in itertools.takewhile(lambda weight: weight is not first_trained, model.parameters()):
            weight.requires_grad_(False)
    for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        layer.weight.requires_grad_(trains_vocabulary)
