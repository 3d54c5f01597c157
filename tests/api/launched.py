"""Runs each command of a JSON file, for a launcher to start. Dropout is off, since each rank draws its own."""

import gc
import json
import sys
from pathlib import Path

import pytest
import torch

from hfrecipes.cli import main
from hfrecipes.train import runner
from tests import savings

load = runner.load_for_training


def without_dropout(*args, **kwargs):
    model = load(*args, **kwargs)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        elif isinstance(module, torch.nn.MultiheadAttention):
            module.dropout = 0.0
    return model


if __name__ == "__main__":
    runner.load_for_training = without_dropout
    for saving in (savings.draw_no_plots, savings.ask_two_general_questions, savings.write_short_samples):
        saving(pytest.MonkeyPatch())
    for words in json.loads(Path(sys.argv[1]).read_text()):
        gc.collect()
        gc.freeze()  # Each run collects garbage several times, and would walk all of the libraries.
        if status := main(words):
            sys.exit(status)
