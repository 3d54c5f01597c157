"""Writes the user's options and a date into a chat template, so that it gives one text wherever it is rendered."""

import re
from datetime import date

from transformers import PreTrainedTokenizerBase

from hfrecipes.errors import UserError
from hfrecipes.recipe.spec import Pretrained

_CLOCK = re.compile(r"""strftime_now\(\s*(["'])([^"']*)\1\s*\)""")


def settle_template(tokenizer: PreTrainedTokenizerBase, model: Pretrained) -> str | None:
    """Returns the date that the template now prints, if it read the clock. The options stay open to a caller."""
    template = tokenizer.get_chat_template() if tokenizer.chat_template else ""
    for name in model.template_options:
        if not (name.isidentifier() and re.search(rf"\b{name}\b", template)):
            cause = "does not read it" if template else "is missing"
            raise UserError(f"model.template_options.{name}: the chat template of {model.name} {cause}. Leave it out.")
    day = date.fromisoformat(model.template_date) if model.template_date else date.today()
    defaults = "".join(
        f"{{% if {name} is not defined %}}{{% set {name} = {value!r} %}}{{% endif %}}\n"
        for name, value in model.template_options.items()
    )
    dated, clocks = _CLOCK.subn(lambda found: repr(day.strftime(found[2])), template)
    if isinstance(tokenizer.chat_template, dict):
        tokenizer.chat_template["default"] = defaults + dated
    elif template:
        tokenizer.chat_template = defaults + dated
    return day.isoformat() if clocks else None
