"""What must hold of every family. Each check's reference is the model's own `forward`, or plain transformers."""

import signal
from contextlib import nullcontext
from functools import cached_property
from unittest import mock

import peft
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn
from transformers.pytorch_utils import Conv1D

import hfrecipes
from hfrecipes.api.finetune import _load_base
from hfrecipes.compute.batch import take_rows
from hfrecipes.compute.gpu import fused_norms
from hfrecipes.losses.likelihood import RoutedLikelihood
from hfrecipes.modeling.hardware import standing_in_for_gpu
from hfrecipes.train.callbacks import ProgressBar
from hfrecipes.train.runner import load_for_training
from tests import tiny
from tests.tasks.helpers import batch_of, one_step, plan_for

TEXTS = [row["text"] for row in tiny.sample_rows("keywords.jsonl")[:40:5]]
ROWS = [{"source": " ".join(text.split()[: 1 + at % 4]), "target": text, "text": text} for at, text in enumerate(TEXTS)]
RUN = {"max_steps": 4, "per_device_train_batch_size": 4, "learning_rate": 1e-2, "warmup_steps": 0, "bf16": False}
RUN |= {"use_cpu": True, "disable_tqdm": True, "logging_steps": 1, "objective.metrics": []}


class Trial:
    """One family's tiny model, and the runs that its checks share."""

    def __init__(self, family, folder):
        self.family, self.folder = family, folder
        self.base = family.save(folder / "base")
        self.recipe = "mlm" if family.kind == "encoder" else "text2text"

    @cached_property
    def plan(self):
        return plan_for(self.recipe, ROWS, **{"model.name": str(self.base)})

    def model(self):
        return load_for_training(self.plan.train, torch.float32).train()

    def run(self, name, *, recipe=None, rows=ROWS, stop_at=None, **settings):
        """With `stop_at`, it gets a SIGTERM in that step, and is resumed."""
        recipe = recipe or self.recipe
        settings |= {"objective.generation.max_new_tokens": 2} if recipe == "text2text" else {}
        arguments = {"eval_data": rows, "model": self.base, "output": self.folder / name, **RUN, **settings}
        if stop_at:

            def on_step_begin(self, args, state, control, **kwargs):
                if state.global_step + 1 == stop_at:
                    signal.raise_signal(signal.SIGTERM)

            try:
                with mock.patch.object(ProgressBar, "on_step_begin", on_step_begin, create=True):
                    hfrecipes.run(recipe, rows, **arguments)
            except SystemExit:
                arguments["resume"] = True
            assert arguments.get("resume"), "the run was not stopped"
        return hfrecipes.run(recipe, rows, **arguments).path

    @cached_property
    def whole_run(self):
        return self.run("whole")

    def load(self, folder):
        model, report = self.family.auto_class.from_pretrained(folder, output_loading_info=True)
        assert not (report["missing_keys"] or report["unexpected_keys"] or report["mismatched_keys"]), report
        return model

    def path(self):
        """How its examples share a pass. Any refusal of the family comes from here."""
        _load_base(self.plan)
        scorer = self.plan.task.loss(self.model())
        if isinstance(scorer, RoutedLikelihood):
            return "one example a pass, with its router's loss"
        sharing = "packed" if scorer.tokens.packs else "padded" if scorer.tokens.batching.pads else "one example a pass"
        return sharing if scorer.tokens.head else f"{sharing}, head not chunked"


def _fast_losses(scorer, batch):
    """The summed loss, and each example's."""
    total, each = 0, torch.zeros(len(batch["labels"]), dtype=torch.float64)
    for rows in scorer.passes(batch, 10_000):
        sums = scorer.sums(take_rows(batch, rows))
        total, each[rows] = total + sums.loss, sums.examples["nll"].double()
    return total, each


def _own_logits(model, batch):
    """An encoder-decoder makes its decoder's input from the labels."""
    inputs = {name: values for name, values in batch.items() if name != "labels" or model.config.is_encoder_decoder}
    return model(**inputs, **{"use_cache": False} if model.can_generate() else {}).logits


def _own_loss(trial, model, batch, routed):
    labels = batch["labels"]
    shifted = labels if trial.family.kind == "encoder" or model.config.is_encoder_decoder else labels[:, 1:]
    if routed:
        return model(**batch, output_router_logits=True, use_cache=False).loss * (shifted != -100).sum()
    logits = _own_logits(model, batch)[0, : shifted.shape[1]]
    return nn.functional.cross_entropy(logits, shifted[0], reduction="sum")


def _gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: w.grad.to_dense().clone() for name, w in model.named_parameters() if w.grad is not None}


def _assert_near(found, expected, share):
    """Each tensor to within a share of its own size, or of a hundredth of the largest."""
    largest = max(float(each.norm()) for each in expected.values())
    for name in found.keys() | expected.keys():
        ours, theirs = found.get(name, torch.zeros(())), expected.get(name, torch.zeros(()))
        assert (ours - theirs).norm() <= share * max(float(theirs.norm()), largest / 100), name


def fast_path_equals_own_forward(trial, path=nullcontext):
    model, examples = trial.model(), trial.plan.train
    with path(model):
        scorer = trial.plan.task.loss(model)
        loss = _fast_losses(scorer, batch_of(examples))[0]
        found = _gradients(model, loss)
    routed = isinstance(scorer, RoutedLikelihood)
    own = sum(_own_loss(trial, model, batch_of(examples, [at]), routed) for at in range(len(examples)))
    torch.testing.assert_close(loss.detach(), own.detach(), rtol=1e-5, atol=0)
    _assert_near(found, _gradients(model, own), 1e-3)


def gpu_path_equals_own_forward(trial):
    with standing_in_for_gpu():
        fast_path_equals_own_forward(trial, fused_norms)


def one_example_moves_no_other(trial):
    model, batch = trial.model(), batch_of(trial.plan.train)
    scorer = trial.plan.task.loss(model)
    changed = {name: values.clone() for name, values in batch.items()}
    real = batch["attention_mask"][2].bool()
    changed["input_ids"][2, real] = (batch["input_ids"][2, real] + 7) % 500 + 10
    # An expert multiplies the tokens of all examples at once, so their last bits depend on each other.
    rounding = 1e-6 if any("expert" in name for name, _ in model.named_parameters()) else 0
    for training in (True, False):
        model.train(training)
        with torch.no_grad():
            before, after = (_fast_losses(scorer, each)[1] for each in (batch, changed))
        assert before[2] != after[2]
        after[2] = before[2]
        torch.testing.assert_close(after, before, rtol=rounding, atol=0)


def division_does_not_change_a_step(trial):
    start = dict(trial.model().named_parameters())
    steps = []
    for size in (8, 2):
        settings = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 8 // size}
        weights, _ = one_step(trial.plan, trial.folder / "step", **settings)
        steps.append({name: weights[name] - start[name].detach() for name in start})
    _assert_near(*steps, 2e-3)


def _exported(run):
    return load_file(run / "model" / "model.safetensors")


def resume_gives_the_same_bits(trial):
    resumed = trial.run("resumed", stop_at=2)
    torch.testing.assert_close(_exported(resumed), _exported(trial.whole_run), rtol=0, atol=0)


def best_checkpoint_is_restored_whole(trial):
    """The highest loss is asked for, which the earlier checkpoint has."""
    best = {"load_best_model_at_end": True, "greater_is_better": True, "metric_for_best_model": "loss", "eval_steps": 2}
    run = trial.run("best", test_data=ROWS, **best)
    assert hfrecipes.load(run).metrics["train"]["best_step"] == 2
    trained_as = trial.plan.task.auto_class
    exported, stored = (trained_as.from_pretrained(run / name) for name in ("model", "checkpoints/checkpoint-2"))
    torch.testing.assert_close(exported.state_dict(), stored.state_dict(), rtol=0, atol=0)


def lora_adapts_the_text_body_and_merges(trial):
    run = trial.run("lora", lora=True, stop_at=2)
    trained_as = trial.plan.task.auto_class
    base, merged = trained_as.from_pretrained(trial.base), trained_as.from_pretrained(run / "model")
    before, after = base.state_dict(), merged.state_dict()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    batch = batch_of(trial.plan.train)
    _own_logits(base, batch).square().sum().backward()
    vocabulary = {id(layer.weight) for layer in (base.get_input_embeddings(), base.get_output_embeddings())}
    embeddings = {name for name, weight in base.state_dict(keep_vars=True).items() if id(weight) in vocabulary}
    changed, needed, allowed = (names - embeddings for names in (changed, *_adaptable(base)))
    assert needed <= changed <= allowed, (needed - changed, changed - allowed)
    with torch.no_grad():
        adapted = _own_logits(peft.PeftModel.from_pretrained(base, run / "adapter"), batch)
        _assert_near({"logits": _own_logits(merged, batch)}, {"logits": adapted}, 1e-4)
    trial.load(run / "model")


def _adaptable(model):
    """By the gradients of a text: the matrices that must have an adapter, and those that may."""
    allowed = set()
    prefix = "" if model.base_model is model else model.base_model_prefix
    for path, module in model.base_model.named_modules(prefix=prefix):
        for leaf, weight in module.named_parameters(recurse=False):
            is_matrix = isinstance(module, nn.Linear | Conv1D) and leaf == "weight"
            is_router = "router" in path or (".gate." in f"{path}." and weight.shape[0] == 4)
            is_experts = weight.ndim == 3 and "expert" in f"{path} {type(module).__name__}".lower()
            reached = weight.grad is not None or ".expert" in path
            if reached and not is_router and (is_matrix or is_experts):
                allowed.add(f"{path}.{leaf}")
    # Mamba reads these as bare weights, and a tiny model may never choose some of its separate experts.
    optional = ("mixer.out_proj", "mamba.out_proj", "dt_proj", ".expert_", "pooler")
    return {name for name in allowed if not any(part in name for part in optional)}, allowed


def export_loads_in_plain_transformers(trial):
    folder = trial.whole_run / "model"
    assert type(trial.load(folder)) is type(trial.load(trial.base))
    with safe_open(trial.base / "model.safetensors", "pt") as base:
        assert set(base.keys()) == _exported(trial.whole_run).keys()
    assert {path.name for path in trial.base.iterdir()} <= {path.name for path in folder.iterdir()}


CHECKS = [
    fast_path_equals_own_forward,
    gpu_path_equals_own_forward,
    one_example_moves_no_other,
    division_does_not_change_a_step,
    resume_gives_the_same_bits,
    best_checkpoint_is_restored_whole,
    lora_adapts_the_text_body_and_merges,
    export_loads_in_plain_transformers,
]
