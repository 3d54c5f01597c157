"""What all classifiers share: a new head, and one text or a pair as tokens, in pieces if it is long."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from hfrecipes.compute.encoders import text_logits
from hfrecipes.compute.packing import plan_passes
from hfrecipes.data.clipping import clipped
from hfrecipes.data.labels import stored_labels
from hfrecipes.data.spec import Row
from hfrecipes.generate.engine import Engine
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.generate.predictor import Prediction, refused
from hfrecipes.limits import MAX_INPUT_CHARACTERS
from hfrecipes.modeling.loading import last_layer
from hfrecipes.modeling.pooling import add_mean_pooling
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.tasks import label_map
from hfrecipes.tasks.base import Task
from hfrecipes.tasks.encoding import Encoded, Example, TokenSequence, text_field
from hfrecipes.tasks.evaluator import Case
from hfrecipes.tasks.matching import MatchEvaluator
from hfrecipes.tasks.windows import SENTENCE_TOKENS, TOO_LONG_TO_READ, sentence_pieces, sentences_of, text_windows

SEPARATOR = ", "
NEEDS_PAIR = 'it was trained on two texts: give the column text_pair, or type "first | second"'
PAIR_IS_CUT = "both texts are long, so only the start of the shorter one was read"
MEASURED_ROWS = 2000
_PIECES_A_BATCH = 4096
"""Each text of a batch is padded to as many pieces as its longest has."""
_ALWAYS_WHOLE = 64
"""Tokens of a text that is too short to lose its point among other sentences."""


@dataclass(frozen=True)
class PieceSizes:
    """In tokens, without special ones. A model's config has them under `pieces`."""

    whole: int
    """The longest input that is read in one pass."""
    piece: int
    """What the sentences of a longer one are joined up to."""


def set_piece_sizes(spec: ModelSpec, rows: Sequence[Row], window: int) -> None:
    """A model is at its best on texts as long as those that it learned from."""
    texts = [" ".join(str(row.get(name) or "") for name in ("text", "text_pair")) for row in rows]
    lengths = [len(spec.tokenize(clipped({"text": text}, window)["text"])) for text in texts]
    fitting = [length for length in lengths if length <= window]
    if 2 * len(fitting) <= len(lengths) or (max(fitting) > _ALWAYS_WHOLE and _is_mostly_boilerplate(rows)):
        sizes = PieceSizes(_ALWAYS_WHOLE, SENTENCE_TOKENS)
    else:
        usual, long = np.percentile(fitting, [50, 99]).astype(int).tolist()
        sizes = PieceSizes(max(_ALWAYS_WHOLE, 2 * long), max(SENTENCE_TOKENS, usual))
    spec.config.pieces = asdict(sizes)


def _is_mostly_boilerplate(rows: Sequence[Row]) -> bool:
    """A sentence that recurs in rows with no label in common says nothing of them. In a pair, it may."""
    labels: dict[str, list[set[str]]] = defaultdict(list)
    for row in rows:
        for sentence in () if row.get("text_pair") or row.get("label") is None else sentences_of(str(row.get("text"))):
            labels[sentence.strip()].append(set(labels_of(row)))
    characters = {sentence: len(sentence) * len(sets) for sentence, sets in labels.items()}
    shared = [sentence for sentence, sets in labels.items() if any(sets) and not set.intersection(*sets)]
    return 2 * sum(characters[sentence] for sentence in shared) > sum(characters.values())


def labels_of(row: Row) -> list[str]:
    """A mapper may return a list."""
    label = row.get("label")
    listed = stored_labels(label)
    return [str(label)] if listed is None else listed


def is_declared(row: Row) -> bool:
    """Whether it only stands for a label that the user has declared."""
    return row.keys() == {"label"}


class ClassifierTask(Task):
    reads_windows = True

    @cached_property
    def label_ids(self) -> dict[str | float, int]:
        return label_map.label_ids(self.spec.config)

    @property
    def usage_input(self) -> object:
        """For the card."""
        pairs = getattr(self.spec.config, "takes_pairs", False)
        return {"text": "It rained.", "text_pair": "The street is wet."} if pairs else "It has not arrived."

    @property
    def fits_head(self) -> bool:
        return self.spec.new_head and (self.settings.head == "fitted" or self.settings.cross_validates)

    def load(self, dtype: torch.dtype, *, announce: bool = False) -> PreTrainedModel:
        model, spec = super().load(dtype, announce=announce and not self.fits_head), self.spec
        if spec.new_head and self.settings.pooling == "mean":
            add_mean_pooling(model)
        if spec.new_head and label_map.is_regression(spec.config) and last_layer(model).bias is not None:
            last_layer(model).bias.data.fill_(spec.config.usual_label)  # Start at the mean, which may be far from 0.
        # A causal model finds a row's last token by the padding after it.
        model.config.get_text_config().pad_token_id = spec.pad_id
        if spec.tokenizer.pad_token is None:
            spec.tokenizer.pad_token = spec.tokenizer.convert_ids_to_tokens(spec.pad_id)
        return model

    def tokens(self, text: str, pair: str | None) -> tuple[Example, bool]:
        """The model's inputs, and whether some of them were left out.

        A long text gives the empty text and then its pieces. Of a pair, each piece of the longer goes with the other.
        """
        spec, texts = self.spec, [text, pair] if pair else [text]
        sizes = PieceSizes(**getattr(spec.config, "pieces", {"whole": self.window, "piece": SENTENCE_TOKENS}))
        special = spec.tokenizer.num_special_tokens_to_add(pair=bool(pair))
        most, whole = min(sizes.whole, self.window - special), self._sequence(texts)
        if len(whole.input_ids) - special <= most:
            return Example((whole,)), False

        def count(part: str) -> int:
            return len(spec.tokenize(part))

        longer, beside, cut = 0, 0, False
        if pair:
            longer = int(count(pair) > count(text))
            other, *rest = text_windows(texts[1 - longer], (self.window - special) // 2, count)
            texts[1 - longer], beside, cut = other, count(other), bool(rest)
            most = min(sizes.whole, self.window - special - beside)
        pieces = sentence_pieces(texts[longer], min(most, max(SENTENCE_TOKENS, sizes.piece - beside)), most, count)
        sequences = []
        for piece in ["", *pieces]:
            texts[longer] = piece
            sequences.append(self._sequence(texts))
        if not sequences[0].input_ids:  # The tokenizer adds no special token.
            sequences[0] = TokenSequence([spec.end_id], None, {name: [0] for name in whole.features})
        return Example(tuple(sequences)), cut

    def _sequence(self, texts: Sequence[str], **options: object) -> TokenSequence:
        """As a batch of one, in which an empty second text still makes a pair."""
        tokenizer = self.spec.tokenizer_for(*texts)
        inputs = tokenizer(*([text] for text in texts), verbose=False, return_attention_mask=False, **options)
        features = {name: values[0] for name, values in inputs.items()}
        return TokenSequence(features.pop("input_ids"), None, features)

    def labelled(self, row: Row, label: float | tuple[float, ...] | None) -> Encoded[Example]:
        text, pair = text_field(row, "text"), row.get("text_pair")
        if self.spec.cuts_texts:
            texts = list(clipped({"text": text} | ({"pair": pair} if pair else {}), self.window).values())
            example = Example((self._sequence(texts, truncation=True, max_length=self.window),))
            cut = len(self._sequence(texts).input_ids) > self.window
        elif len(text) + len(pair or "") > MAX_INPUT_CHARACTERS:
            return Encoded([], dropped=TOO_LONG_TO_READ)
        else:
            example, cut = self.tokens(text, pair)
        return Encoded([replace(example, label=label)] if example.input_ids else [], cut, "no tokens")

    def spell(self, example: Example) -> str:
        return " ".join(self.spec.spell(each.input_ids) for each in example.sequences[1:] or example.sequences)

    def predict(self, engine: Engine, rows: Sequence[Row], options: GenerationOptions) -> list[list[Prediction]]:
        inputs = {at: self.tokens(*texts) for at, row in enumerate(rows) if (texts := input_texts(row, self.spec))}
        numbers, results = list(inputs), [refused(NEEDS_PAIR, options)] * len(rows)
        sizes = [len(example.sequences) for example, _ in inputs.values()]
        for group in plan_passes(sizes, _PIECES_A_BATCH, _PIECES_A_BATCH):
            chosen = [numbers[at] for at in group]
            batch = self.collate([inputs[at][0] for at in chosen])
            for at, logits in zip(chosen, text_logits(engine.class_logits, batch, self.spec.config), strict=True):
                entries = vars(self.spec.config)
                if thresholds := rows[at].get("_thresholds"):  # A scored row has those that the other folds chose.
                    entries = {"thresholds": dict(zip(self.spec.config.id2label.values(), thresholds, strict=True))}
                answers, is_cut = self.of_logits(logits, entries, options), inputs[at][1]
                results[at] = [each.flagged(PAIR_IS_CUT if is_cut else "") for each in answers]
        return results


def input_texts(row: Row, spec: ModelSpec) -> tuple[str, str | None] | None:
    """None if the model was trained on pairs, and the row has one text."""
    text, pair = text_field(row, "text"), row.get("text_pair")
    if pair or not getattr(spec.config, "takes_pairs", False):
        return text, pair
    text, _, pair = text.partition(" | ")
    return (text, pair) if pair else None


@dataclass(frozen=True, kw_only=True)
class LabelEvaluator(MatchEvaluator):
    config: PreTrainedConfig
    has_labels: bool = True

    f1 = "micro_f1"
    kind = "label"

    def cases(self, rows: Iterable[Row]) -> list[Case]:
        """With the labels as the model spells them. One that it lacks stays, and will count as missed."""
        names = {key: self.config.id2label[at] for key, at in label_map.label_ids(self.config).items()}

        def spelled(row: Row) -> str:
            return SEPARATOR.join(names.get(label_map.label_key(each), each) for each in dict.fromkeys(labels_of(row)))

        return [Case(row, row["text"], [spelled(row)]) for row in rows]
