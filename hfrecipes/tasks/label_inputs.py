"""A classifier's input: one text or a pair, as tokens."""

from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.tasks import label_map
from hfrecipes.tasks.encoder import Encoder, text_field
from hfrecipes.tasks.example import Example

NEEDS_PAIR = 'it takes two texts: type "first | second"'


class TextEncoder(Encoder):
    cuts_rows = True

    def tokens(self, text: str, pair: str | None) -> tuple[Example, bool]:
        """The model's inputs, and whether they were cut."""
        tokenizer = self.spec.tokenizer_for(text, pair or "")
        inputs = tokenizer(text, pair or None, verbose=False, return_attention_mask=False)
        if cut := len(inputs["input_ids"]) > self.window:
            inputs = tokenizer(text, pair or None, truncation=True, max_length=self.window, return_attention_mask=False)
        return Example.of(**inputs), cut


def input_texts(row: Row, spec: ModelSpec) -> tuple[str, str | None] | None:
    """None if the model was trained on pairs, and the row has one text."""
    text, pair = text_field(row, "text"), row.get("text_pair")
    if pair or not getattr(spec.config, "takes_pairs", False):
        return text, pair
    text, _, pair = text.partition(" | ")
    return (text, pair) if pair else None


def require_head(spec: ModelSpec) -> None:
    if not (spec.new_head or label_map.has_head(spec.config)):
        raise UserError(
            f"{spec.name} has no classification head yet. Train one with `hfrecipes run classify`, or name a "
            "classifier, as in --model distilbert/distilbert-base-uncased-finetuned-sst-2-english"
        )
