"""What a process that gets its shards from the first holds before they come."""

from unittest import mock

import torch
from peft import LoraConfig, get_peft_model

from hfrecipes import ranks
from hfrecipes.train.sharding import send_from_main
from tests import tiny


def test_it_has_the_first_processes_dtypes_and_none_of_the_values(tiny_model, monkeypatch):
    def load(dtype):
        model = tiny.auto_class("t5").from_pretrained(tiny_model("t5"), dtype=dtype)
        return get_peft_model(model, LoraConfig(target_modules=["q"]))

    first, other = load(torch.float16), load(torch.float32)
    assert {weight.dtype for weight in first.parameters() if not weight.requires_grad} == {torch.float16, torch.float32}
    sent = []
    monkeypatch.setattr(ranks, "from_all", lambda value: sent.append(value) or sent)
    for rank, model in enumerate((first, other)):
        monkeypatch.setenv("RANK", str(rank))
        send_from_main(mock.Mock(model=model))
    for expected, found in zip(first.parameters(), other.parameters(), strict=True):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.untyped_storage().nbytes() == found.element_size() < expected.untyped_storage().nbytes()
