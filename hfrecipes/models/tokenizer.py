"""Loads a model's tokenizer."""

from typing import Any

from transformers import AutoTokenizer

from hfrecipes.errors import UserError
from hfrecipes.models.fetching import explained


def load_tokenizer(name: str, location: str, *, revision: str | None, trust_remote_code: bool) -> Any:
    with explained(name):
        tokenizer = AutoTokenizer.from_pretrained(location, revision=revision, trust_remote_code=trust_remote_code)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:  # transformers makes an empty one in silence.
        raise UserError(f"{name} has no tokenizer files. Name a tokenizer with model.tokenizer=NAME.")
    return tokenizer
