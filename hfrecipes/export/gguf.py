"""GGUF, for llama.cpp and Ollama: the weights and the sizes of the Llama, Qwen and Gemma layouts."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedConfig, PreTrainedModel

from hfrecipes.errors import UserError
from hfrecipes.export import gguf_vocabulary
from hfrecipes.export.base import Format, architecture
from hfrecipes.export.llama_cpp import FILE, LlamaCppEngine, find_program, quantize
from hfrecipes.export.modelfile import modelfile
from hfrecipes.generate.decoding import end_ids
from hfrecipes.limits import MAX_GGUF_TOKENS
from hfrecipes.modeling.conversation import chat_format
from hfrecipes.modeling.loading import load_model, stored_dtype
from hfrecipes.modeling.spec import ModelSpec

_LAYOUTS = {name: name for name in ("llama", "qwen2", "qwen3", "gemma", "gemma2")}
_LAYOUTS |= {"mistral": "llama", "gemma3_text": "gemma3", "gemma3": "gemma3"}
# What llama.cpp assumes of a Gemma: how often a layer attends to all tokens, and how many layers the 27B model has.
_FULL_ATTENTION_EVERY = {"gemma2": 2, "gemma3_text": 6}
_LAYERS_OF_27B = {"gemma2": 46, "gemma3_text": 62}


class Gguf(Format):
    name = "gguf"
    sizes = ("f16", "q8_0", "q4_k_m")
    packages = ("gguf",)
    engine = LlamaCppEngine

    def unfit(self, spec: ModelSpec) -> str | None:
        writes = architecture(spec).endswith(("ForCausalLM", "ForConditionalGeneration"))
        if not (writes and spec.config.model_type in _LAYOUTS):
            return "it is written for Llama, Mistral, Qwen and Gemma models that write text"
        config = spec.config.get_text_config()
        kind = _rope(config)["rope_type"]
        if kind not in ("default", "linear") and (kind, config.model_type) != ("llama3", "llama"):
            return f"its positions are scaled by {kind}"
        return _unfit_attention(config) or gguf_vocabulary.unfit(spec)

    def notes(self, spec: ModelSpec, *, chat: bool) -> list[str]:
        if chat and chat_format(spec).call_form:
            return ["Its Modelfile has no tool calls, so Ollama makes none. `hfrecipes serve` does."]
        return []

    def check_installed(self) -> None:
        super().check_installed()
        find_program("llama-server")

    def write(self, spec: ModelSpec, size: str, folder: Path, *, chat: bool) -> None:
        import gguf

        model, layout = load_model(AutoModelForCausalLM, spec, stored_dtype(spec)), _LAYOUTS[spec.config.model_type]
        generation = GenerationConfig.from_pretrained(spec.location)
        path = folder / (FILE if size == "f16" else "f16.gguf")
        writer = gguf.GGUFWriter(path, layout, use_temp_file=True)
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
        _add_sizes(writer, model.get_decoder())
        tokens = model.config.get_text_config().vocab_size
        gguf_vocabulary.add_vocabulary(writer, spec, tokens, end_ids(generation), chat=chat)
        for name, weight in _weights(model, layout):
            writer.add_tensor(name, weight.numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        if size != "f16":
            quantize(path, folder / FILE, size)
            path.unlink()
        shutil.copyfile(Path(spec.location, "generation_config.json"), folder / "generation_config.json")
        (folder / "Modelfile").write_text(modelfile(spec, generation, chat=chat), encoding="utf-8", newline="")


def _rope(config: PreTrainedConfig) -> dict[str, Any]:
    """Gemma 3 has one for each kind of layer."""
    return dict(config.rope_parameters.get("full_attention", config.rope_parameters))


def _unfit_attention(config: PreTrainedConfig) -> str | None:
    """llama.cpp tells which layers have a sliding window, and how attention is scaled, from the family alone."""
    layers, window = config.num_hidden_layers, getattr(config, "sliding_window", None) or 0
    kinds = getattr(config, "layer_types", None) or ["sliding_attention" if window else "full_attention"] * layers
    slides = [kind == "sliding_attention" for kind in kinds]
    if config.model_type not in _FULL_ATTENTION_EVERY:
        is_reached = any(slides) and window < min(config.max_position_embeddings, MAX_GGUF_TOKENS)
        return f"llama.cpp would ignore its sliding window of {window:,} tokens" if is_reached else None
    every = _FULL_ATTENTION_EVERY[config.model_type]
    if layers < every or slides != [(at + 1) % every != 0 for at in range(layers)]:
        return f"llama.cpp needs the last of every {every} layers to have full attention, and its layer_types differ"
    is_27b = layers == _LAYERS_OF_27B[config.model_type]
    assumed = config.hidden_size // config.num_attention_heads if is_27b else config.head_dim
    if config.query_pre_attn_scalar != assumed:
        return f"llama.cpp would take its query_pre_attn_scalar to be {assumed}"
    return None


def _head_size(decoder: PreTrainedModel) -> int:
    return int(decoder.layers[0].self_attn.head_dim)


def _add_sizes(writer: Any, decoder: PreTrainedModel) -> None:
    import gguf

    config, rope = decoder.config, _rope(decoder.config)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_size(decoder))
    writer.add_value_length(_head_size(decoder))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(_head_size(decoder))
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    if config.model_type in ("gemma2", "gemma3_text"):
        writer.add_sliding_window(config.sliding_window)
        if config.attn_logit_softcapping:
            writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
        if config.final_logit_softcapping:
            writer.add_final_logit_softcapping(config.final_logit_softcapping)
    if local := config.rope_parameters.get("sliding_attention"):
        writer.add_rope_freq_base_swa(local["rope_theta"])


def _weights(model: PreTrainedModel, layout: str) -> Iterator[tuple[str, Tensor]]:
    """Matrices in half precision, and vectors in full. A tied output layer and a vision tower are left out."""
    import gguf

    family = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == layout)
    decoder, output = model.get_decoder(), model.get_output_embeddings()
    names, head = gguf.get_tensor_name_map(family, decoder.config.num_hidden_layers), _head_size(decoder)
    parameters = dict(decoder.named_parameters("model"))
    if output.weight is not model.get_input_embeddings().weight:
        parameters |= dict(output.named_parameters("lm_head"))
    for name, parameter in parameters.items():
        weight = parameter.detach().float()
        if layout == "llama" and (".q_proj." in name or ".k_proj." in name):
            # llama.cpp rotates neighbours in a head, where transformers pairs its two halves.
            weight = weight.unflatten(0, (-1, 2, head // 2)).transpose(1, 2).reshape(weight.shape)
        if layout.startswith("gemma") and name.endswith("norm.weight"):
            weight = weight + 1
        if not (known := names.get_name(name, try_suffixes=(".weight", ".bias"))):
            raise UserError(f"GGUF's {layout} layout has no place for the weight {name}. Choose another --to.")
        yield known, weight.half() if weight.ndim > 1 else weight
    if (rope := _rope(decoder.config))["rope_type"] == "llama3":
        unscaled = rope["rope_theta"] ** -(torch.arange(0, head, 2) / head)
        yield "rope_freqs.weight", unscaled / decoder.rotary_emb.inv_freq.float()
