"""What is known of a model before its weights are loaded: its config and its tokenizer."""

import copy
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from tokenizers import Regex, models, pre_tokenizers
from transformers import AutoModel, AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from hfrecipes.data.store import file_digest
from hfrecipes.data.versions import READING_VERSION, Since
from hfrecipes.errors import UserError
from hfrecipes.modeling.fetching import explained
from hfrecipes.recipe.spec import Pretrained

_LIMITS = (
    "max_position_embeddings",
    "max_seq_len",
    "max_encoder_position_embeddings",
    "max_decoder_position_embeddings",
)

_LONGEST_PIECE = 2_000_000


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


def most_tokens(config: PreTrainedConfig) -> int | None:
    config = config.get_text_config()
    limits = [limit for name in _LIMITS if (limit := getattr(config, name, None)) and limit > 0]
    if not limits or config.model_type not in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return min(limits, default=None)
    with torch.device("meta"):
        return int(min(limits)) - first_position(AutoModel.from_config(copy.deepcopy(config)))


def first_position(model: PreTrainedModel) -> int:
    """RoBERTa and its kin number positions from just past the padding id."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else int(padding) + 1


@dataclass(frozen=True)
class ModelSpec:
    name: str
    """As the user gave it."""
    location: str
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    new_token_ids: tuple[int, ...] = ()
    scratch_folder: TemporaryDirectory[str] | None = None
    """Holds a model with random weights for as long as it is needed."""
    trust_remote_code: bool = False
    new_head: bool = False
    """Whether the config has other labels than the stored classifier, which then starts afresh."""
    revision: str | None = None
    """The commit on the Hub that every file is taken from."""
    template_date: str | None = None
    """The date that its chat template prints, if it prints one."""
    processor_files: tuple[Path, ...] = ()
    adapter: Path | None = None
    """The folder of an adapter to merge into the weights at `location`."""
    adapter_revision: str | None = None
    reading: int = READING_VERSION
    """A resumed run keeps the one that it began with."""

    @property
    def cuts_texts(self) -> bool:
        """Whether a text is trained on only as far as it fits the window."""
        return self.reading < Since.WHOLE_TEXTS

    @property
    def hub_id(self) -> str | None:
        return None if Path(self.location).is_dir() else self.location

    def identity(self) -> list[str | None]:
        """A model is known by its commit or its weights, so a run may be moved."""
        folders = filter(None, (None if self.hub_id else Path(self.location), self.adapter))
        weights = (path for folder in folders for path in sorted(folder.glob("*.safetensors")))
        return [self.hub_id, self.revision, *map(file_digest, weights)]

    @property
    def has_own_vocabulary(self) -> bool:
        """Whether the tokenizer was built from a recipe's training text."""
        return bool(getattr(self.config, "vocabulary_from_corpus", False))

    @property
    def is_encoder_decoder(self) -> bool:
        return bool(self.config.is_encoder_decoder)

    @cached_property
    def positions(self) -> int | None:
        """The most tokens that the model takes, or None if it has relative positions and no limit."""
        return most_tokens(self.config)

    @cached_property
    def wrapping(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before and after a text."""
        return _around(self.tokenizer("a", return_special_tokens_mask=True))

    @cached_property
    def target_wrapping(self) -> tuple[list[int], list[int]]:
        """The same for a decoder's target, which may be in another language."""
        return _around(self.tokenizer(text_target="a", return_special_tokens_mask=True))

    @cached_property
    def chat_formats(self) -> dict[str, Any]:
        """Where `chat_format` keeps what it has found out."""
        return {}

    @cached_property
    def special_token(self) -> re.Pattern[str]:
        """Matches any special token's spelling. Tokens that the user added are not special."""
        spellings = sorted(special_tokens(self.tokenizer), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, spellings)) or "(?!)")

    @cached_property
    def _literal_tokenizer(self) -> Any:
        return literal_copy(self.tokenizer)

    def tokenizer_for(self, *texts: str) -> Any:
        """The tokenizer for a user's texts, in which the spelling of a special token stays text."""
        return self._literal_tokenizer if any(map(self.special_token.search, texts)) else self.tokenizer

    @property
    def end_id(self) -> int:
        for candidate in (self.tokenizer.eos_token_id, self.tokenizer.sep_token_id):
            if candidate is not None:
                return int(candidate)
        raise UserError(f"The tokenizer of {self.name} has no end token, so it cannot stop. Set model.tokenizer.")

    @property
    def pad_id(self) -> int:
        """Padding is told apart by the mask, so any id will do."""
        return int(self.end_id if self.tokenizer.pad_token_id is None else self.tokenizer.pad_token_id)

    def tokenize(self, text: str) -> list[int]:
        if len(text) > _LONGEST_PIECE:
            return [token for piece in pieces(text) for token in self.tokenize(piece)]
        return list(self.tokenizer_for(text)(text, add_special_tokens=False, verbose=False)["input_ids"])

    def tokenize_target(self, text: str) -> list[int]:
        """Marian has a second vocabulary for these."""
        return list(self.tokenizer_for(text)(text_target=text, add_special_tokens=False, verbose=False)["input_ids"])

    def spell(self, ids: Sequence[int]) -> str:
        """The text with its special tokens."""
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def detokenize(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))


def pieces(text: str) -> Iterator[str]:
    """A tokenizer needs about a hundred times a text's size in memory, so a very long one is cut before a space."""
    start = 0
    while len(text) - start > _LONGEST_PIECE:
        end = start + _LONGEST_PIECE // 2
        end = max(text.rfind(" ", start + _LONGEST_PIECE // 4, end), 0) or end
        yield text[start:end]
        start = end
    yield text[start:]


def _around(encoded: Any) -> tuple[list[int], list[int]]:
    special = encoded["special_tokens_mask"]
    first, last = special.index(0), len(special) - special[::-1].index(0)
    return encoded["input_ids"][:first], encoded["input_ids"][last:]
