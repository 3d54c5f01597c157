"""Tiny random models of real architectures, and tokenizers to go with them."""

import json
import re
import string
from collections import Counter
from pathlib import Path

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

SAMPLES = Path(__file__).parent.parent / "recipes" / "samples"
CAUSAL = ["gpt2", "llama", "qwen2", "gemma2", "granite"]
MASKED = ["bert", "distilbert", "roberta"]
SEQ2SEQ = ["t5", "bart"]
ALL = CAUSAL + MASKED + SEQ2SEQ
_RENAMED = hasattr(tf.TrainingArguments, "activation_checkpointing")
CHECKPOINTING = "activation_checkpointing" if _RENAMED else "gradient_checkpointing"

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|done|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def sample_rows(name):
    return [json.loads(line) for line in (SAMPLES / name).read_text(encoding="utf-8").splitlines()]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def _corpus():
    return [row["text"] for row in sample_rows("keywords.jsonl")[:200]]


def tokenizer_for(family):
    """Each with the special tokens of its family: GPT-2 has no start or padding token, and Llama a start token."""
    if family in ("bert", "distilbert"):
        return _wordpiece()
    special = ["<s>", "<pad>", "</s>", "<mask>", "<|turn|>", "<|done|>"]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(_corpus(), trainer)
    wrapping = {"llama": "<s> $A", "gemma2": "<s> $A", "roberta": "<s> $A </s>", "bart": "<s> $A </s>", "t5": "$A </s>"}
    if family in wrapping:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=wrapping[family], special_tokens=[("<s>", 0), ("</s>", 2)]
        )
    names = {"eos_token": "</s>"}
    if family != "gpt2":
        names |= {"bos_token": "<s>", "pad_token": "<pad>", "mask_token": "<mask>"}
    return tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names)


def _wordpiece():
    words = [word for word, _ in Counter(re.findall("[a-z]+", " ".join(_corpus()).lower())).most_common(300)]
    letters = string.ascii_lowercase + string.digits
    special = ["[UNK]", "[PAD]", "[SEP]", "[CLS]", "[MASK]"]
    tokens = dict.fromkeys([*special, *letters, *string.punctuation, *(f"##{each}" for each in letters), *words])
    tokenizer = Tokenizer(models.WordPiece({token: index for index, token in enumerate(tokens)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", pair="[CLS] $A [SEP] $B:1 [SEP]:1", special_tokens=[("[CLS]", 3), ("[SEP]", 2)]
    )
    names = dict(zip(["unk_token", "pad_token", "sep_token", "cls_token", "mask_token"], special, strict=True))
    return tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names)


def config_for(family, vocab_size=640, **changes):
    """No dropout, and weights large enough that a wrong mask or position shows in the loss."""
    ids = {"vocab_size": vocab_size, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.15, **ids}
    sizes |= {"max_position_embeddings": 512}
    decoder = {**sizes, "intermediate_size": 64, "num_key_value_heads": 1}
    encoder = {**sizes, "intermediate_size": 64, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    bart = {f"{side}_{name}": value for side in ("encoder", "decoder")
            for name, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 64}.items()}  # fmt: skip
    t5 = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 1}
    settings = {
        "gpt2": {**sizes, "pad_token_id": None, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
        "llama": decoder,
        "qwen2": decoder,
        "gemma2": {**decoder, "head_dim": 16, "sliding_window": 8, "final_logit_softcapping": 2.0},
        "granite": {**decoder, "logits_scaling": 8.0},
        "bert": encoder,
        "roberta": encoder,
        "distilbert": {**sizes, "hidden_dim": 64, "dropout": 0.0, "attention_dropout": 0.0},
        "t5": {**ids, **t5, "dropout_rate": 0.0},
        "bart": {**ids, **bart, "d_model": 32, "dropout": 0.0, "init_std": 0.15, "max_position_embeddings": 512},
    }[family]
    return tf.AutoConfig.for_model(family, **settings | changes)


def auto_class(family):
    if family in CAUSAL:
        return tf.AutoModelForCausalLM
    return tf.AutoModelForMaskedLM if family in MASKED else tf.AutoModelForSeq2SeqLM


def model_for(family, **changes):
    torch.manual_seed(0)
    model = auto_class(family).from_config(config_for(family, **changes))
    if family == "bart":
        model.final_logits_bias.normal_()
    return model.eval()


def save_model(family, folder, *, chat=False, dtype=None, **changes):
    tokenizer = tokenizer_for(family)
    tokenizer.chat_template = CHAT_TEMPLATE if chat else None
    model_for(family, **changes).to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def random_examples(family, lengths, seed=0):
    """Rows as a user's script has them after tokenizing, with some positions unlabelled."""
    generator = torch.Generator().manual_seed(seed)
    rows = []
    for length in lengths:
        ids = torch.randint(6, 600, (length,), generator=generator).tolist()
        if family in SEQ2SEQ:
            labels = torch.randint(6, 600, (2 + length * 7 % 11,), generator=generator).tolist()
        elif family in MASKED:
            labels = [token if at % 3 == 1 else -100 for at, token in enumerate(ids)]
        else:
            labels = [-100] * (length // 4) + ids[length // 4 :]
        rows.append({"input_ids": ids, "attention_mask": [1] * length, "labels": labels})
    return rows


def collate(rows):
    padding = {"input_ids": 1, "attention_mask": 0, "labels": -100}
    return {
        name: torch.nn.utils.rnn.pad_sequence([torch.tensor(row[name]) for row in rows], True, value)
        for name, value in padding.items()
    }


def naive_sums(model, row):
    """A row's summed loss, hits and count, from the model's own logits for that row alone."""
    batch = collate([row])
    logits, labels = model(**batch).logits[0], batch["labels"][0]
    if model.config.model_type in CAUSAL:
        logits, labels = logits[:-1], labels[1:]
    loss = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
    return loss, int((logits.argmax(1) == labels).sum()), int((labels != -100).sum())
