"""FSDP2 through accelerate: only the first process holds the whole model in fp32, at the start and at the end."""

from collections import Counter
from typing import Any

from torch import nn
from transformers import TrainingArguments

from hfrecipes import ranks
from hfrecipes.modeling import compat


def is_sent_from_main(arguments: TrainingArguments) -> bool:
    """Whether the other processes get their shards from the first."""
    return bool(arguments.fsdp) and int(arguments.fsdp_config.get("version", 2)) == 2


def send_from_main(trainer: Any) -> None:
    """The other processes keep only their weights' shapes, in the first's dtypes: T5 has two of them in fp16."""
    weights = trainer.model.state_dict(keep_vars=True)
    dtypes = ranks.from_all({name: weight.dtype for name, weight in weights.items()})[0]
    if not ranks.is_main():
        for name, weight in weights.items():
            weight.data = weight.new_empty((), dtype=dtypes[name]).expand_as(weight)
    # Not through `fsdp_config`, which would make every later `from_pretrained` skip its weights too.
    trainer.accelerator.state.fsdp_plugin.cpu_ram_efficient_loading = True


def keep_tied_weights_together(accelerator: Any, model: nn.Module) -> None:
    """accelerate would put T5's embeddings, and BERT's, into several groups, which FSDP refuses."""
    plugin, prepare = accelerator.state.fsdp_plugin, accelerator.prepare
    if plugin.fsdp_version != 2:
        return
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    tied = {key for key, count in uses.items() if count > 1}
    embedded = {id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding)} if not tied else set()
    apart = {type(each).__name__ for each in model.modules() if (tied | embedded) & set(map(id, each.parameters()))}
    present = {type(each).__name__ for each in model.modules()}
    if blocks := plugin.transformer_cls_names_to_wrap or sorted(present & set(compat.unsplit_blocks(model)) - apart):
        plugin.transformer_cls_names_to_wrap = blocks
    if not tied:
        return

    def with_embeddings_hidden(*parts: Any, **options: Any) -> Any:
        with compat.replaced(model, get_input_embeddings=lambda: None, get_output_embeddings=lambda: None):
            return prepare(*parts, **options)

    accelerator.prepare = with_embeddings_hidden
