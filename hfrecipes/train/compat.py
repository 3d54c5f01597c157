"""Every use of a private name of the Trainer or of accelerate, and what differs between their supported versions."""

from typing import Any

from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from accelerate.data_loader import DataLoaderShard
from torch import nn
from torch.serialization import register_package
from transformers import Trainer

from hfrecipes.modeling.compat import replaced

# Among several CPU processes, older Trainers load the optimizer to "cpu:0", which older torch does not know.
register_package(15, lambda storage: None, lambda storage, place: storage if place.startswith("cpu:") else None)


class HookedTrainer(Trainer):
    """Hands the Trainer's private steps to methods that a subclass may override."""

    # The loss is already divided by the count of the whole step.
    loss_is_scaled_for_ga = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not hasattr(Trainer, "loss_is_scaled_for_ga"):  # Older versions go by this instead.
            self.model_accepts_loss_kwargs = True

    def create_accelerator_and_postprocess(self) -> None:
        """torch can shard over CPU processes. accelerate does not know that, and would run DDP in silence."""
        super().create_accelerator_and_postprocess()
        state = self.accelerator.state
        if self.args.fsdp and state.distributed_type == DistributedType.MULTI_CPU:
            state.fsdp_plugin = FullyShardedDataParallelPlugin(**self.args.fsdp_plugin_args)
            state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            self.is_fsdp_enabled = True

    def _track_num_input_tokens(self, inputs: Any) -> None:
        self.count_tokens(inputs)

    def count_tokens(self, inputs: Any) -> None:
        super()._track_num_input_tokens(inputs)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self.write_checkpoint(model, trial)

    def write_checkpoint(self, model: nn.Module, trial: Any) -> None:
        super()._save_checkpoint(model, trial)

    def write_weights(self, folder: str) -> None:
        self.save_model(folder, _internal_call=True)

    def write_optimizer(self, folder: str) -> None:
        self._save_optimizer_and_scheduler(folder)
        self._save_scaler(folder)

    def _load_scaler(self, checkpoint: str | None) -> None:
        if self.accelerator.scaler is not None:  # A checkpoint from fp16 may go on in another precision.
            super()._load_scaler(checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if not self.restore_from(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if not self.restore_from(self.state.best_model_checkpoint):
            super()._load_best_model()

    def restore_from(self, checkpoint: str) -> bool:
        """False leaves the weights to the Trainer."""
        return False

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        position = super()._init_training_state(*args, **kwargs)
        self.on_state_ready()
        return position

    def on_state_ready(self) -> None:
        """`state` has been made, or read from a checkpoint."""

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if not self.control.should_training_stop:  # Resumed at its end, the Trainer would take one step more.
            super()._run_epoch(*args, **kwargs)

    def _get_dataloader(self, *args: Any, is_training: bool = False, **kwargs: Any) -> Any:
        """`dataloader_drop_last` is for training. A score is of all rows."""
        with replaced(self.args, dataloader_drop_last=is_training and self.args.dataloader_drop_last):
            return super()._get_dataloader(*args, is_training=is_training, **kwargs)

    def _get_eval_sampler(self, eval_dataset: Any) -> None:
        """Keeps the rows in order, which length grouping would not."""

    def _prepare_inputs(self, inputs: Any) -> Any:
        return self.move_inputs(inputs)

    def move_inputs(self, inputs: Any) -> Any:
        return super()._prepare_inputs(inputs)

    def forget_preparation(self) -> None:
        """`evaluate` marks the model as prepared, and accelerate would then leave DDP out of `train` in silence."""
        if getattr(self.model, "_is_accelerate_prepared", False):
            self.model._is_accelerate_prepared = False
            self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)


def use_one_gpu(arguments: Any) -> None:
    arguments._n_gpu = 1


def keep_on_host(loader: Any) -> None:
    """accelerate's loader then leaves its batches where they are. One that dispatches them cannot."""
    if isinstance(loader, DataLoaderShard):
        loader.device = None
