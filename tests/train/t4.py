"""A T4's path on this machine's device: fp16 with loss scaling, no bf16 and no flash kernel."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from accelerate import Accelerator

from hfrecipes.modeling.hardware import standing_in_for_gpu


@contextmanager
def as_on_a_t4(first_scale=2.0**16):
    """On a CPU, accelerate would leave fp16 out in silence, though torch has its autocast and its scaler."""
    own_init = Accelerator.__init__

    def init(self, *args, **kwargs):
        own_init(self, *args, **kwargs)
        if self.mixed_precision == "fp16":
            self.native_amp, self.scaler = True, torch.amp.GradScaler(self.device.type, first_scale)

    with standing_in_for_gpu("T4"), patch.object(Accelerator, "__init__", init):
        yield
