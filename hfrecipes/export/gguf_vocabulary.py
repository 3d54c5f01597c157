"""A tokenizer in llama.cpp's terms. It has code of its own for each way to split words, and knows them by name."""

import json
import re
from collections.abc import Sequence
from typing import Any

from hfrecipes.modeling.conversation import chat_format
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.runs.writing import Json

_BYTE = re.compile("<0x[0-9A-F]{2}>")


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
