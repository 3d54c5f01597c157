"""Tiny random models of any family in transformers, made by shrinking its default config."""

import inspect
import json
import random
from dataclasses import dataclass, field

import torch
import transformers as tf
from transformers.models.auto import modeling_auto as auto

from tests import tiny

POSITIONS = 128
"""Fewer than a packed row has, which some models trip over."""

_SIZES = {
    32: "hidden_size d_model n_embd dim embed_dim embedding_size emb_dim hidden_act_size pooler_hidden_size "
    "word_embed_proj_dim out_hidden_size projection_dim lru_width attention_hidden_size true_hidden_size",
    48: "intermediate_size d_ff ffn_dim hidden_dim n_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size dff "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp "
    "moe_shared_expert_intermediate_size dense_intermediate_size expert_ffn_hidden_size",
    2: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads attention_heads "
    "num_key_value_heads num_kv_heads num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers "
    "num_decoder_layers num_encoder_layers depth num_experts_per_tok top_k moe_topk moe_k linear_num_key_heads "
    "linear_num_value_heads",
    16: "head_dim d_kv kv_channels kv_lora_rank q_lora_rank v_head_dim linear_key_head_dim linear_value_head_dim "
    "query_pre_attn_scalar image_size",
    8: "sliding_window local_attention window_size qk_rope_head_dim qk_nope_head_dim rotary_dim state_size "
    "mamba_d_state ssm_state_size chunk_size mamba_chunk_size patch_size attention_chunk_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    640: "vocab_size decoder_vocab_size",
    POSITIONS: "max_position_embeddings n_positions max_seq_len",
    0.15: "initializer_range init_std",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_SMALL |= {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2}
_SMALL |= {"cls_token_id": 0, "sep_token_id": 2, "mask_token_id": 3}

_CLASSES = {
    "encoder": tf.AutoModelForMaskedLM,
    "encoder-decoder": tf.AutoModelForSeq2SeqLM,
    "under a vision tower": tf.AutoModelForImageTextToText,
}


@dataclass(frozen=True)
class Family:
    name: str
    kind: str
    changes: dict = field(default_factory=dict)
    """What shrinking cannot guess. A dict under the name of a sub-config goes to that."""

    @property
    def auto_class(self):
        return _CLASSES.get(self.kind, tf.AutoModelForCausalLM)

    def save(self, folder):
        torch.manual_seed(0)
        config = _shrunk(type(tf.AutoConfig.for_model(self.name)), self.changes)
        with torch.device("meta"):
            assert self.auto_class.from_config(config).num_parameters() < 20e6, f"{self.name} has not shrunk"
        model = self.auto_class.from_config(config)
        for weight in model.parameters():  # Norms and biases start as constants, and would hide being lost.
            weight.data += 0.05 * torch.randn_like(weight)
        model.save_pretrained(folder)
        tokenizer = tiny.tokenizer_for({"encoder": "roberta", "encoder-decoder": "t5"}.get(self.kind, "llama"))
        tokenizer.save_pretrained(folder)
        if self.kind == "under a vision tower":
            (folder / "preprocessor_config.json").write_text(json.dumps({"do_resize": True}))
        return folder


def _shrunk(config_class, changes, default=None):
    """`default` is what a parent config holds, which has more to it than the class's own defaults."""
    default = default or config_class()
    accepted = set(inspect.signature(config_class.__init__).parameters)
    settings = {}
    for name, value in vars(default).items():
        if isinstance(value, tf.PreTrainedConfig):
            settings[name] = _shrunk(type(value), changes.get(name, {}), value).to_dict()
        elif name in _SMALL and name in accepted and (value is not None or name.endswith("_id")):
            settings[name] = _SMALL[name]
        elif ("drop" in name or "jitter" in name) and isinstance(value, float):
            settings[name] = 0.0
        elif name.endswith("layer_types") and value and name in accepted:  # One of each, such as sliding and full.
            settings[name] = (list(dict.fromkeys(value)) * 2)[:2]
    if default.is_encoder_decoder:
        settings["decoder_start_token_id"] = 2
    settings |= {name: value for name, value in changes.items() if not isinstance(settings.get(name), dict)}
    return config_class(**settings)


def _of_kind(kind, *names, **changed):
    return [Family(name, kind) for name in names] + [Family(name, kind, changes) for name, changes in changed.items()]


_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 0], "partial_rotary_factor": 0.25}
FAMILIES = [
    *_of_kind("causal", "gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3"),
    *_of_kind("causal", "olmo3", "granite", "cohere2", "opt", "bloom", "falcon", "smollm3"),
    *_of_kind("encoder", "bert", "distilbert", "roberta", "modernbert", "deberta-v2", "albert", "mpnet"),
    *_of_kind("encoder-decoder", "t5", "mt5", "bart", "mbart", "marian", "t5gemma"),
    *_of_kind("mixture of experts", "mixtral", "qwen3_moe", "gpt_oss", "olmoe", "granitemoe"),
    *_of_kind("mixture of experts", "deepseek_v3", "glm_moe_dsa"),
    *_of_kind(
        "recurrent or hybrid",
        "mamba",
        "qwen3_next",
        mamba2={"num_heads": 4},
        lfm2={"layer_types": ["conv", "full_attention"]},
        falcon_h1={"mamba_d_ssm": 32, "mamba_n_heads": 2, "mamba_d_head": 16},
        jamba={"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    ),
    *_of_kind(
        "under a vision tower",
        "llava",
        gemma3={"mm_tokens_per_image": 4},
        qwen3_5={"text_config": {"rope_parameters": _MROPE}},
    ),
]
QUICK = ["gpt_neox", "modernbert", "mbart", "qwen3_moe", "falcon_h1", "qwen3_5"]
"""One of each kind."""


def registered():
    """Every language model in transformers' own registry."""
    registry = dict.fromkeys(auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "causal")
    registry |= dict.fromkeys(auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, "encoder")
    registry |= dict.fromkeys(auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, "encoder-decoder")
    return [Family(name, kind) for name, kind in sorted(registry.items())]


def drawn(count, seed):
    listed = {family.name for family in FAMILIES}
    return random.Random(seed).sample([family for family in registered() if family.name not in listed], count)
