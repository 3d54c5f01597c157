"""Every field of `TrainingArguments` is honoured or refused."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import transformers as tf
from safetensors.torch import load_file
from transformers.integrations import neftune

import hfrecipes
from hfrecipes import UserError
from hfrecipes.train.callbacks import ProgressBar
from tests import tiny
from tests.tasks.helpers import one_step, plan_for

ROWS = [{"text": row["text"]} for row in tiny.sample_rows("keywords.jsonl")[:50:5]]
START = {"max_steps": 4, "per_device_train_batch_size": 4, "learning_rate": 1e-2, "bf16": False, "disable_tqdm": True}
START |= {"objective.generation.max_new_tokens": 1}
BEST = {"load_best_model_at_end": True, "eval_steps": 2}


@dataclass
class Changes:
    """Setting the field to `value` changes `what` of a run with the settings `beside`."""

    what: str
    value: object
    beside: dict = dataclasses.field(default_factory=dict)


@dataclass
class Refused:
    value: object


@dataclass
class HandedOn:
    """It concerns what a small run on one CPU cannot show, and reaches the Trainer as it was given."""

    value: object
    beside: dict = dataclasses.field(default_factory=dict)


FIELDS = {
    "per_device_train_batch_size": Changes("weights", 2),
    "num_train_epochs": Changes("weights", 2, {"max_steps": -1}),
    "max_steps": Changes("weights", 2),
    "learning_rate": Changes("weights", 1e-3),
    "lr_scheduler_type": Changes("weights", "cosine"),
    "lr_scheduler_kwargs": Changes("weights", {"num_cycles": 2}, {"lr_scheduler_type": "cosine"}),
    "warmup_steps": Changes("weights", 3),
    "optim": Changes("weights", "sgd"),
    "optim_args": Changes("weights", "momentum=0.9", {"optim": "sgd"}),
    "weight_decay": Changes("weights", 0.5),
    "adam_beta1": Changes("weights", 0.5),
    "adam_beta2": Changes("weights", 0.5),
    "adam_epsilon": Changes("weights", 1e-2),
    "gradient_accumulation_steps": Changes("weights", 2),
    "max_grad_norm": Changes("weights", 0.0),
    "label_smoothing_factor": Changes("weights", 0.2),
    "bf16": Changes("weights", True),
    "neftune_noise_alpha": Changes("weights", 5.0),
    "seed": Changes("weights", 1),
    "data_seed": Changes("weights", 1),
    "dataloader_drop_last": Changes("weights", True),
    "train_sampling_strategy": Changes("weights", "sequential"),
    "load_best_model_at_end": Changes("best", True, {"eval_steps": 2}),
    "metric_for_best_model": Changes("best", "accuracy", BEST | {"greater_is_better": True}),
    "greater_is_better": Changes("best", True, BEST),
    "activation_checkpointing": Changes("recomputes", True),
    "gradient_checkpointing": Changes("recomputes", True),
    "logging_strategy": Changes("log", "epoch"),
    "logging_steps": Changes("log", 1),
    "logging_first_step": Changes("log", True),
    "include_num_input_tokens_seen": Changes("log", "all"),
    "eval_strategy": Changes("log", "no"),
    "eval_steps": Changes("log", 1),
    "eval_delay": Changes("log", 2),
    "eval_on_start": Changes("log", True),
    "skip_memory_metrics": Refused(False),
    "save_strategy": Changes("checkpoints", "no"),
    "save_steps": Changes("checkpoints", 3, BEST | {"save_total_limit": 9}),
    "save_total_limit": Changes("checkpoints", 3, {"save_steps": 1}),
    "report_to": Changes("files", "tensorboard"),
    "activation_checkpointing_kwargs": HandedOn({"use_reentrant": False}, {"activation_checkpointing": True}),
    "gradient_checkpointing_kwargs": HandedOn({"use_reentrant": False}, {"gradient_checkpointing": True}),
    "dataloader_prefetch_factor": HandedOn(3, {"dataloader_num_workers": 1}),
    "dataloader_multiprocessing_context": Refused("fork"),
    "dataloader_num_workers": HandedOn(1),
    "dataloader_pin_memory": HandedOn(False),
    "per_device_eval_batch_size": HandedOn(3),
    "average_tokens_across_devices": HandedOn(True),
    "torch_empty_cache_steps": HandedOn(2),
    "log_on_each_node": HandedOn(False),
    "log_level": HandedOn("error"),
    "log_level_replica": HandedOn("error"),
    "disable_tqdm": HandedOn(True),
    "run_name": HandedOn("first"),
    "project": HandedOn("notes"),
    "use_cpu": HandedOn(True),
    "full_determinism": HandedOn(False),
    "accelerator_config": HandedOn({"non_blocking": True}),
    "debug": HandedOn("underflow_overflow"),
    "ddp_find_unused_parameters": HandedOn(False),
    "ddp_bucket_cap_mb": HandedOn(10),
    "ddp_broadcast_buffers": HandedOn(False),
    "ddp_static_graph": HandedOn(False),
    "ddp_timeout": HandedOn(60),
    "ddp_backend": Refused("gloo"),
    "torch_compile": Refused(True),
    "fp16": Refused(True),
    "tf32": Refused(True),
    "optim_target_modules": Refused(["attn"]),
    "dataloader_in_order": Refused(False),
    "fsdp": Refused("full_shard"),
    "fsdp_config": Refused({"version": 2}),
    "deepspeed": Refused({"zero_optimization": {"stage": 2}}),
    "local_rank": Refused(0),
    **dict.fromkeys(["trackio_space_id", "trackio_bucket_id", "trackio_static_space_id"], Refused("me/space")),
}
NAMES = [field.name for field in dataclasses.fields(tf.TrainingArguments) if field.init]


@pytest.fixture(scope="module")
def observe(tiny_model, tmp_path_factory):
    seen = {}

    def observed(settings):
        if (key := repr(settings)) not in seen:
            found, begin = {}, ProgressBar.on_train_begin

            def on_train_begin(self, args, state, control, model, **kwargs):
                found.update(arguments=args, recomputes=model.model.gradient_checkpointing)
                begin(self, args, state, control)

            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(ProgressBar, "on_train_begin", on_train_begin)
                output, model = tmp_path_factory.mktemp("run"), tiny_model("llama")
                places = {"eval_data": ROWS, "test_data": ROWS, "model": model, "output": output}
                run = hfrecipes.run("causal_lm", ROWS, **places, **START | settings)
            seen[key] = found | {
                "weights": load_file(output / "model" / "model.safetensors")["model.norm.weight"].tolist(),
                "log": [json.loads(line) for line in (output / "log.jsonl").read_text().splitlines()],
                "checkpoints": sorted(int(path.name.partition("-")[2]) for path in output.glob("checkpoints/check*")),
                "files": sorted(str(path.parent.name) for path in Path(output).rglob("events.*")),
                "best": run.metrics["train"]["best_step"],
                "scored": run.metrics["tuned"]["loss"],
            }
        return seen[key]

    return observed


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_a_field_is_honoured_or_refused(name, observe):
    """A field that is not in the table must be one that cannot be set at all."""
    expected = FIELDS.get(name)
    if expected is None:
        with pytest.raises(UserError, match=f"^{name} cannot be set"):
            hfrecipes.run("causal_lm", ROWS, **{name: "1"})
    elif isinstance(expected, Refused):
        with pytest.raises(UserError, match=name):
            observe({name: expected.value})
    elif isinstance(expected, Changes):
        changed = observe(expected.beside | {name: expected.value})
        assert changed[expected.what] != observe(expected.beside)[expected.what]
    else:
        together = {key: each.value for key, each in FIELDS.items() if isinstance(each, HandedOn) and not each.beside}
        settings = expected.beside | {name: expected.value} if expected.beside else together
        found = observe({key: value for key, value in settings.items() if key in NAMES})
        plain = tf.TrainingArguments(**expected.beside | {name: expected.value, "use_cpu": True})
        assert getattr(found["arguments"], name) == getattr(plain, name)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"lr_scheduler_type": "noam", "lr_scheduler_kwargs": {"timescale": 9}}, "noam takes no lr_scheduler_kwargs"),
        ({"lr_scheduler_type": "constant", "lr_scheduler_kwargs": {"power": 2}}, "constant takes no"),
        ({"lr_scheduler_type": "cosine", "lr_scheduler_kwargs": {"power": 2}}, "do not suit"),
        ({"optim_args": "momentum=0.9"}, "optim_args has no effect"),
        ({"optim": "sgd", "adam_beta1": 0.5}, "adam_beta1 has no effect"),
        ({"eval_strategy": "epoch", "eval_steps": 2}, "without eval_strategy=steps"),
        ({"greater_is_better": True}, "without load_best_model_at_end"),
        ({"dataloader_drop_last": True, "per_device_train_batch_size": 11}, "would drop all 10"),
    ],
)
def test_a_setting_that_the_others_leave_without_effect_is_refused(settings, said, observe):
    with pytest.raises(UserError, match=said):
        observe(settings)


def test_saving_keeps_its_own_interval_beside_the_best_checkpoint(observe):
    found = observe(BEST | {"greater_is_better": True, "max_steps": 7, "save_steps": 3, "save_total_limit": 9})
    assert (found["checkpoints"], found["best"]) == ([2, 3, 6, 7], 2)


def test_dropping_the_last_batch_leaves_every_validation_row(observe):
    found = observe({"dataloader_drop_last": True, "eval_steps": 4, "per_device_eval_batch_size": 4})
    during = next(entry["eval_loss"] for entry in found["log"] if "eval_loss" in entry)
    assert during == pytest.approx(found["scored"], rel=1e-6)


def test_neftune_scales_its_noise_by_each_examples_own_length(tiny_model, tmp_path, monkeypatch):
    plan, shapes = plan_for("causal_lm", ROWS, **{"model.name": tiny_model("llama")}), []
    add_noise = neftune.neftune_post_forward_hook

    def noted(module, inputs, output):
        if module.training:
            shapes.append(tuple(output.shape[:2]))  # The library takes the scale from this length.
        return add_noise(module, inputs, output)

    monkeypatch.setattr(neftune, "neftune_post_forward_hook", noted)
    one_step(plan, tmp_path, neftune_noise_alpha=5.0, per_device_train_batch_size=10)
    assert sorted(shapes) == sorted((1, length) for length in plan.train.stats.lengths)
