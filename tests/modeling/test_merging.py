"""The check of a merged adapter tells rounding from a fault."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import Linear as LoraLinear

from hfrecipes import RunFailed
from hfrecipes.modeling.lora import few_tokens, merge_adapters
from tests import tiny


def touchy_model(**changes):
    """Deep and with sharp attention, so that rounding grows from layer to layer."""
    return tiny.model_for("llama", num_hidden_layers=16, hidden_size=128, initializer_range=0.3, **changes).to(
        torch.bfloat16
    )


def saved_adapter(model, targets, folder):
    adapted = get_peft_model(model, LoraConfig(target_modules=targets, init_lora_weights=False, lora_alpha=32))
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


@torch.no_grad()
def test_a_good_adapter_merges_in_bf16_though_its_logits_move(tmp_path):
    adapted = saved_adapter(touchy_model(), "all-linear", tmp_path)
    before = adapted(**few_tokens(adapted)).logits.float()
    merged = merge_adapters(touchy_model(), tmp_path)
    assert (merged(**few_tokens(merged)).logits - before).norm() > 0.05 * before.norm()
    torch.testing.assert_close(merged.state_dict(), adapted.merge_and_unload().state_dict())


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_an_adapter_on_a_tied_head_is_caught(tmp_path):
    saved_adapter(touchy_model(tie_word_embeddings=True), ["lm_head"], tmp_path)
    tied = touchy_model(tie_word_embeddings=True)
    with pytest.raises(RunFailed, match=r"Merging changed model.embed_tokens"):
        merge_adapters(tied, tmp_path)


def test_a_wrong_scale_is_caught_and_named(tmp_path, monkeypatch):
    saved_adapter(touchy_model(), ["o_proj"], tmp_path)
    delta = LoraLinear.get_delta_weight
    monkeypatch.setattr(LoraLinear, "get_delta_weight", lambda self, name: delta(self, name) / 2)
    with pytest.raises(RunFailed, match=r"Merging changed model.layers.0.self_attn.o_proj.*The adapter is whole"):
        merge_adapters(touchy_model(), tmp_path)
