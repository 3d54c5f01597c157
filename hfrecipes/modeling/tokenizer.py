"""Loads a model's tokenizer, and makes the copy of it that reads special tokens as text."""

import copy
import re
from typing import Any

from tokenizers import Regex, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from hfrecipes.errors import UserError
from hfrecipes.modeling.fetching import explained
from hfrecipes.recipe.spec import Pretrained


def load_tokenizer(name: str, location: str, *, revision: str | None, trust_remote_code: bool) -> Any:
    with explained(name):
        tokenizer = AutoTokenizer.from_pretrained(location, revision=revision, trust_remote_code=trust_remote_code)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:  # transformers makes an empty one in silence.
        raise UserError(f"{name} has no tokenizer files. Name a tokenizer with model.tokenizer=NAME.")
    return tokenizer


def marks_languages(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether it puts a language's code on each source and each target, as those of mBART and NLLB do."""
    return hasattr(tokenizer, "src_lang") and hasattr(tokenizer, "tgt_lang")


def set_languages(tokenizer: PreTrainedTokenizerBase, model: Pretrained) -> None:
    for setting, attribute in (("source_language", "src_lang"), ("target_language", "tgt_lang")):
        if (code := getattr(model, setting)) is None:
            continue
        if not marks_languages(tokenizer):
            raise UserError(f"The tokenizer of {model.name} has no language codes. Leave model.{setting} out.")
        codes = sorted(getattr(tokenizer, "lang_code_to_id", None) or tokenizer.get_added_vocab())
        if code not in codes:
            near = [each for each in codes if each.lower().startswith(code[:2].lower())] or codes
            raise UserError(f"model.{setting}={code} is no language of {model.name}. It has {', '.join(near[:8])}.")
        setattr(tokenizer, attribute, code)
        tokenizer.init_kwargs[attribute] = code  # These are what `save_pretrained` writes.


def special_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    return {token.content: number for number, token in tokenizer.added_tokens_decoder.items() if token.special}


def literal_copy(tokenizer: PreTrainedTokenizerBase) -> Any:
    """A tokenizer to which `</s>` in a text is four characters."""
    literal = copy.deepcopy(tokenizer)
    literal.split_special_tokens = True
    backend = getattr(literal, "backend_tokenizer", None)
    if backend and isinstance(backend.model, models.Unigram):  # It also has them as pieces, and finds them there.
        starts = "|".join(f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in special_tokens(tokenizer))
        cut = pre_tokenizers.Split(Regex(starts), "merged_with_previous")
        backend.pre_tokenizer = pre_tokenizers.Sequence([backend.pre_tokenizer, cut]) if backend.pre_tokenizer else cut
    return literal
