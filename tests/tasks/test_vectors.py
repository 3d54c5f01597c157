import numpy as np
import torch
from transformers import AutoModelForSequenceClassification

from hfrecipes.tasks.encoding import Example
from hfrecipes.tasks.vectors import head_inputs, mean_vectors


def test_one_pass_gives_both_the_mean_of_the_tokens_and_what_the_head_reads(tiny_model):
    model = AutoModelForSequenceClassification.from_pretrained(tiny_model("bert")).eval()
    ids, passes = [5, 9, 7, 11], []
    with torch.no_grad():
        body = model.bert(torch.tensor([ids]))
    model.register_forward_hook(lambda *_: passes.append(1))
    means, inputs = (read(model, [Example.of(ids)], 0, "").vectors for read in (mean_vectors, head_inputs))
    np.testing.assert_allclose(means, body.last_hidden_state.mean(1), atol=1e-6)
    np.testing.assert_allclose(inputs, body.pooler_output, atol=1e-6)
    assert len(passes) == 1
