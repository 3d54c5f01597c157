"""Each layout in a real llama-server, against transformers' own tokens."""

import json
from contextlib import closing

import pytest
import torch
import transformers as tf
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from hfrecipes import Pretrained, UserError
from hfrecipes.export.catalog import choose_format
from hfrecipes.export.gguf import Gguf, modelfile
from hfrecipes.modeling.opening import open_model
from hfrecipes.modeling.spec import ModelSpec
from tests import tiny
from tests.shared_runs import needs_llama_cpp

TEXTS = [row["text"] for row in tiny.sample_rows("keywords.jsonl")[:10]]
AWKWARD = ["It's 12345 km,  or so.\n\nCafé 春天 🙂", " two  spaces\tand a tab", "I'LL"]
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 16}
LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
LAYOUTS = {
    "llama": {"rope_parameters": LLAMA_3},
    "mistral": {"sliding_window": None},
    "qwen2": {},
    "qwen3": {},
    "gemma": {},
    "gemma2": {"query_pre_attn_scalar": 32, "sliding_window": 8},
    "gemma3_text": {"query_pre_attn_scalar": 32, "sliding_window": 8, "num_hidden_layers": 6},
}
SIZES = {"vocab_size": 640, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 256}
SIZES |= {"initializer_range": 0.2, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": [5, 2]}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}


def sentencepiece_like(*, leading_space):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    special = ["<s>", "<pad>", "</s>", "<unk>", "<|turn|>", "<|done|>"]
    trainer = trainers.BpeTrainer(vocab_size=350, special_tokens=special, show_progress=False)
    tokenizer.train_from_iterator(TEXTS * 2, trainer)
    learned = json.loads(tokenizer.to_str())["model"]
    vocabulary = learned["vocab"] | {f"<0x{byte:02X}>": len(learned["vocab"]) + byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, list(map(tuple, learned["merges"])), byte_fallback=True))
    steps = [normalizers.Prepend("▁")] * leading_space + [normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens(special)
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names)


def tokenizer_for(family):
    if not family.startswith(("llama", "qwen")):
        return sentencepiece_like(leading_space=family == "mistral")
    tokenizer, digits = tiny.tokenizer_for("llama"), r"\p{N}{1,3}" if family == "llama" else r"\p{N}"
    words = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"
    split = pre_tokenizers.Split(Regex(words + r"|\s*[\r\n]+|\s+(?!\S)|\s+"), "isolated")
    steps = [split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return tokenizer


def config_for(family, **changes):
    if family == "gemma3":
        text = config_for("gemma3_text", **changes).to_dict()
        return tf.Gemma3Config(text_config=text, vision_config=TOWER, mm_tokens_per_image=4, eos_token_id=[5, 2])
    return tf.AutoConfig.for_model(family, **SIZES | LAYOUTS[family] | changes)


@pytest.mark.parametrize(
    ("family", "changes", "said"),
    [
        ("gemma3_text", {"layer_types": ["sliding_attention", "full_attention"] * 3}, "layer_types differ"),
        ("gemma3", {"num_hidden_layers": 4}, "layer_types differ"),
        ("gemma2", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types differ"),
        ("gemma2", {"query_pre_attn_scalar": 48}, "query_pre_attn_scalar to be 32"),
        ("mistral", {"sliding_window": 8}, "sliding window of 8"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, "sliding window of 8"),
    ],
)
def test_attention_that_llama_cpp_would_compute_otherwise_is_refused(family, changes, said):
    spec = ModelSpec("model", "model", config_for(family, **changes), tokenizer_for("gemma"))
    spec.config.architectures = ["AnyForCausalLM"]
    with pytest.raises(UserError, match=said):
        choose_format("gguf", None, spec)


@needs_llama_cpp
@pytest.mark.parametrize("family", [*LAYOUTS, "gemma3"])
def test_llama_cpp_reads_and_writes_the_same_tokens(family, tmp_path):
    torch.manual_seed(0)
    model = tf.AutoModelForCausalLM.from_config(config_for(family)).eval()
    for weight in (each for each in model.parameters() if each.ndim == 1):
        weight.data += 0.3 * torch.randn_like(weight)
    tokenizer = tokenizer_for(family)
    tokenizer.chat_template = tiny.CHAT_TEMPLATE
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    spec = open_model(Pretrained(str(tmp_path / "model")))
    assert not Gguf().unfit(spec)
    Gguf().write(spec, "f16", tmp_path, chat=True)
    with closing(Gguf.engine(tmp_path, spec)) as engine:
        chats = [[{"role": "user", "content": text}] for text in TEXTS + AWKWARD]
        prompts = [spec.tokenizer.apply_chat_template(each, add_generation_prompt=True)["input_ids"] for each in chats]
        assert list(map(engine.own_prompt, chats)) == prompts
        assert [engine.stops_at(token) for token in (5, 2, 80)] == [True, True, False]
        for prompt in prompts[:3]:
            asked = {"prompt": prompt, "n_predict": 1, "n_probs": 5, "logit_bias": [[80, 100]], "temperature": 0}
            best = engine._server.post("/completion", **asked)["completion_probabilities"][0]["top_logprobs"]
            expected = model(torch.tensor([prompt])).logits[0, -1].log_softmax(0)[[each["id"] for each in best]]
            assert [each["logprob"] for each in best] == pytest.approx(expected.tolist(), abs=0.05)


def test_the_modelfile_has_the_template_in_gos_terms_and_the_stop_tokens(chat_run):
    folder = chat_run.path / "model"
    lines = modelfile(open_model(Pretrained(str(folder))), tf.GenerationConfig.from_pretrained(folder), chat=True)
    assert r'{{ if .System }}{{ "<|turn|>system\n" }}{{ .System }}{{ "<|done|>\n<|turn|>user\n" }}' in lines
    assert r'1 }}{{ "<|done|>\n<|turn|>assistant\n" }}' in lines
    assert {'PARAMETER stop "<|done|>"', "PARAMETER temperature 0"} <= set(lines.splitlines())
