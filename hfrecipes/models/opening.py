"""Reads a model's config and tokenizer, which is how every command starts on a model."""

from transformers import AddedToken, AutoConfig

from hfrecipes.errors import UserError
from hfrecipes.models.fetching import check_available, explained, locate
from hfrecipes.models.spec import ModelSpec
from hfrecipes.models.tokenizer import load_tokenizer
from hfrecipes.recipe.spec import Pretrained, Scratch


def open_model(model: Pretrained | Scratch) -> ModelSpec:
    if isinstance(model, Scratch):
        raise UserError("This recipe starts from random weights. Run it first, and give that run in its place.")
    location, trusted = locate(model.name), model.trust_remote_code
    check_available(location)
    with explained(model.name):
        config = AutoConfig.from_pretrained(location, trust_remote_code=trusted)
    name = model.tokenizer or model.name
    tokenizer = load_tokenizer(name, locate(name), revision=None, trust_remote_code=trusted)
    known = len(tokenizer)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in model.new_tokens])
    new_ids = tuple(range(known, len(tokenizer)))
    return ModelSpec(model.name, location, config, tokenizer, new_ids, trust_remote_code=trusted)
