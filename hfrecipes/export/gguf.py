"""GGUF, for llama.cpp and Ollama: the weights, the vocabulary and the Modelfile."""

import json
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedConfig, PreTrainedModel

from hfrecipes.errors import UserError
from hfrecipes.export.base import Format, architecture
from hfrecipes.export.llama_cpp import FILE, LlamaCppEngine, find_program, quantize
from hfrecipes.generate.engine import end_ids
from hfrecipes.generate.fast.stepper import completed
from hfrecipes.limits import MAX_GGUF_TOKENS
from hfrecipes.modeling.conversation import chat_format
from hfrecipes.modeling.loading import load_model, stored_dtype
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.runs.writing import Json

_BYTE = re.compile("<0x[0-9A-F]{2}>")

_MARK = "Turn0text"
_TEMPLATE = (
    "{{ if .System }}%s{{ .System }}%s{{ else }}%s{{ end }}"
    "{{ range $at, $turn := .Messages }}"
    '{{ if eq .Role "user" }}{{ .Content }}{{ if eq (len (slice $.Messages $at)) 1 }}%s{{ else }}%s{{ end }}'
    '{{ else if eq .Role "assistant" }}{{ .Content }}%s{{ end }}'
    "{{ end }}"
)

_LAYOUTS = {name: name for name in ("llama", "qwen2", "qwen3", "gemma", "gemma2")}
_LAYOUTS |= {"mistral": "llama", "gemma3_text": "gemma3", "gemma3": "gemma3"}
# What llama.cpp assumes of a Gemma: how often a layer attends to all tokens, and how many layers the 27B model has.
_FULL_ATTENTION_EVERY = {"gemma2": 2, "gemma3_text": 6}
_LAYERS_OF_27B = {"gemma2": 46, "gemma3_text": 62}


def unfit(spec: ModelSpec) -> str | None:
    described = _described(spec) if spec.tokenizer.is_fast else None
    if described and described["model"]["type"] == "BPE" and (_is_sentencepiece(described) or _splitting(described)):
        return None
    return "its tokenizer is of no kind that we know llama.cpp's name for"


def adds_start(spec: ModelSpec, *, chat: bool) -> bool:
    """Whether prompts begin with the start token. llama.cpp then adds it, and drops the template's own."""
    opening = chat_format(spec).prompt([{"role": "user", "content": "a"}]) if chat else spec.wrapping[0]
    return opening[:1] == [spec.tokenizer.bos_token_id]


def add_vocabulary(writer: Any, spec: ModelSpec, size: int, ends: Sequence[int], *, chat: bool) -> None:
    """`size` is the number of embeddings, which may be more than there are tokens."""
    described, tokenizer = _described(spec), spec.tokenizer
    spellings = {index: token for token, index in tokenizer.get_vocab().items()}
    tokens = [spellings.get(index, f"[PAD{index}]") for index in range(size)]
    merges = [each.split(" ") if isinstance(each, str) else each for each in described["model"]["merges"]]
    writer.add_token_types(_kinds(spec, described, spellings, size))
    if _is_sentencepiece(described):
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("▁"))
        for added in described["added_tokens"]:  # These are looked for in the text as it is typed.
            tokens[added["id"]] = added["content"].replace("▁", " ")
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_splitting(described))
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_token_list(tokens)
    writer.add_add_bos_token(adds_start(spec, chat=chat))
    writer.add_add_eos_token(False)
    writer.add_bos_token_id(spec.end_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id)
    writer.add_eos_token_id(spec.end_id)  # A template may print it, so the end of a turn is named apart.
    others = [token for token in ends if token != spec.end_id]
    for add, token in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
        add(token)
    if tokenizer.unk_token_id is not None:
        writer.add_unk_token_id(tokenizer.unk_token_id)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.get_chat_template())


def _kinds(spec: ModelSpec, described: Json, spellings: dict[int, str], size: int) -> list[int]:
    from gguf import TokenType

    kinds = [TokenType.NORMAL if index in spellings else TokenType.UNUSED for index in range(size)]
    for added in described["added_tokens"]:
        kinds[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    if _is_sentencepiece(described):
        for index in (index for index, token in spellings.items() if _BYTE.fullmatch(token)):
            kinds[index] = TokenType.BYTE
    return list(map(int, kinds))


def _described(spec: ModelSpec) -> Json:
    return dict(json.loads(spec.tokenizer.backend_tokenizer.to_str()))


def _is_sentencepiece(described: Json) -> bool:
    return bool(described["model"].get("byte_fallback"))


def _splitting(described: Json) -> str | None:
    first = described["pre_tokenizer"] or {"type": None}
    steps = first.get("pretokenizers", [first])
    kinds = [step["type"] for step in steps]
    if kinds == ["ByteLevel"]:
        return "gpt-2"
    if kinds == ["Digits", "ByteLevel"]:
        return "smollm"
    pattern = steps[0]["pattern"].get("Regex", "") if kinds == ["Split", "ByteLevel"] else ""
    if not pattern.startswith("(?i:'s|"):
        return None
    return "llama-bpe" if r"\p{N}{1,3}" in pattern else "qwen2"


def modelfile(spec: ModelSpec, generation: GenerationConfig, *, chat: bool) -> str:
    """Ollama's own defaults sample, and penalise repeats."""
    config = completed(generation, generation)
    parameters = {"temperature": 0, "repeat_penalty": 1, "num_predict": config.max_new_tokens}
    if config.do_sample:
        parameters |= {"temperature": config.temperature, "top_k": config.top_k, "top_p": config.top_p}
    lines = [f"FROM ./{FILE}", f'TEMPLATE """{_go_template(spec) if chat else "{{ .Prompt }}"}"""']
    lines += [f'PARAMETER stop "{spec.spell([token])}"' for token in end_ids(config)]
    return "".join(f"{line}\n" for line in lines + [f"PARAMETER {name} {value}" for name, value in parameters.items()])


def _go_template(spec: ModelSpec) -> str:
    def around(*roles: str) -> list[str]:
        text = chat_format(spec).prompt_text([{"role": role, "content": _MARK} for role in roles])
        return re.split(_MARK, text.removeprefix(spec.tokenizer.bos_token) if adds_start(spec, chat=True) else text)

    opening, before_reply, after_reply, last = around("user", "assistant", "user")
    try:
        before_system, after_system, _ = around("system", "user")
    except (TemplateError, ValueError):  # It has no place for one, so it opens the first question.
        before_system, after_system = opening, "\n\n"
    pieces = before_system, after_system, opening, last, before_reply, after_reply
    return _TEMPLATE % tuple(f"{{{{ {json.dumps(piece, ensure_ascii=False)} }}}}" for piece in pieces)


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
        return _unfit_attention(config) or unfit(spec)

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
        add_vocabulary(writer, spec, tokens, end_ids(generation), chat=chat)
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
