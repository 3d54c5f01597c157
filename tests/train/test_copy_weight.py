import pytest
import torch
from torch.nn import functional

from hfrecipes import UserError
from hfrecipes.losses.distillation import DistillationConfig
from hfrecipes.objectives import TextToText
from tests import tiny

END = 2
PAIRS = [
    ([7, 8, END], [9, 8, 8, 7, END], [1, 3, 1, 3, 1]),
    ([10, 11, 12, 13, 14, 15, 16, 17, 18], [7, 18, 20, 21, 22, 10, 18, END], [1, 3, 1, 1, 1, 3, 1, 1]),
    ([30], [30, 1, END], [3, 1, 1]),  # 1 also pads the prompts.
]


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_the_first_use_of_a_prompts_token_counts_more_in_training_only(family):
    model, rows, weighted, plain = tiny.model_for(family), [], 0, 0
    for prompt, target, weights in PAIRS:
        ids, labels = (prompt + target, [-100] * len(prompt) + target) if family == "gpt2" else (prompt, target)
        rows.append({"input_ids": ids, "attention_mask": [1] * len(ids), "labels": labels})
        logits = model(**tiny.collate(rows[-1:])).logits[0]
        logits = logits[len(prompt) - 1 : -1] if family == "gpt2" else logits
        each = functional.cross_entropy(logits, torch.tensor(target), reduction="none")
        weighted, plain = weighted + (each * torch.tensor(weights)).sum(), plain + each.sum()
    loss, batch = TextToText(copy_weight=3).build_loss(model), tiny.collate(rows)
    torch.testing.assert_close(loss.sums(batch).loss.sum(), plain)

    model.train()
    for tried in (loss, DistillationConfig(tiny.model_for(family), 0.0, 2.0).added_to(loss)):
        sums = tried.sums(batch)
        torch.testing.assert_close(sums.examples["loss"].sum().float(), plain)
        found, expected = (
            torch.autograd.grad(each, list(model.parameters()), retain_graph=each is weighted)
            for each in (sums.loss, weighted)
        )
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_a_weight_of_zero_is_refused():
    with pytest.raises(UserError, match="copy_weight must be above 0"):
        TextToText(copy_weight=0)
