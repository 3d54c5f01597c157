"""Makes a model with random weights and a tokenizer of its own, which a run then treats as its base."""

import dataclasses
import itertools
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from hfrecipes.data.records import READING_VERSION
from hfrecipes.errors import UserError
from hfrecipes.language.lexicon import with_unusual_words_cut
from hfrecipes.modeling import compat
from hfrecipes.modeling.architectures import ARCHITECTURES
from hfrecipes.modeling.opening import open_model
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.recipe.spec import Pretrained, Scratch

PAD, UNKNOWN, START, END = "<pad>", "<unk>", "<bos>", "<eos>"
MASK = "[MASK]"

_CHARACTER = r"[\s\S]"
# A word or a mark keeps the space before it, so that joining the tokens gives the text back.
_WORD = r" ?\p{Han}| ?[\p{L}\p{M}\p{N}&&\P{Han}]+(?:['’]\p{L}+)*| ?\S|\s"


def build_tokenizer(
    scratch: Scratch, texts: Callable[[], Iterable[str]], symbols: Sequence[str] = (), reading: int = READING_VERSION
) -> Any:
    """`symbols` are further special tokens. Padding is id 0, and every text gets a start token.

    An encoder's also gets an end token, and it has a mask token.
    """
    encoder = scratch.architecture == "electra"
    special = [PAD, UNKNOWN, START, END, MASK, *symbols] if encoder else [PAD, UNKNOWN, START, END, *symbols]
    kind = scratch.vocabulary if scratch.vocabulary != "auto" else _suited_kind(texts())
    if kind == "bpe":
        # The tokenizer ships with the model, so it must not learn a name. A resumed run needs the tokens that it had.
        tokenizer = _bpe(scratch, map(with_unusual_words_cut, texts()) if reading > 4 else texts(), special)
    else:
        tokenizer = _counted(scratch, texts(), special, _CHARACTER if kind == "characters" else _WORD)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{START} $A {END}" if encoder else f"{START} $A",
        pair=f"{START} $A {END} $B {END}" if encoder else f"{START} $A {END} $B",
        special_tokens=[(token, special.index(token)) for token in (START, END)],
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token=PAD,
        unk_token=UNKNOWN,
        bos_token=START,
        eos_token=END,
        **{"mask_token": MASK, "sep_token": END} if encoder else {},
        extra_special_tokens=list(symbols),
        model_max_length=scratch.context,
        model_input_names=["input_ids", "attention_mask"],
    )


def _suited_kind(texts: Iterable[str]) -> str:
    sample = "".join(text[:1000] for text in itertools.islice(texts, 200))
    chinese = sum("\u4e00" <= character <= "\u9fff" for character in sample)
    return "characters" if chinese > len(sample) / 2 else "bpe"


def _bpe(scratch: Scratch, texts: Iterable[str], special: list[str]) -> Tokenizer:
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if scratch.vocab_size < len(alphabet) + len(special):
        raise UserError(
            f"model.vocab_size must be at least {len(alphabet) + len(special)} for BPE, to hold every byte."
        )
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=scratch.vocab_size,
        min_frequency=max(2, scratch.min_count),
        special_tokens=special,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def _counted(scratch: Scratch, texts: Iterable[str], special: list[str], pattern: str) -> Tokenizer:
    splitter = pre_tokenizers.Split(Regex(pattern), "isolated")
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(text if pattern == _CHARACTER else (piece for piece, _ in splitter.pre_tokenize_str(text)))
    common = sorted((piece for piece in counts if counts[piece] >= scratch.min_count), key=lambda p: (-counts[p], p))
    if not common:
        raise UserError(f"Nothing occurs {scratch.min_count} times in the training text. Lower model.min_count.")
    tokens = list(dict.fromkeys([*special, "\n", *common]))[: scratch.vocab_size]
    tokenizer = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, unk_token=UNKNOWN))
    tokenizer.pre_tokenizer = splitter
    tokenizer.decoder = decoders.Fuse()
    return tokenizer


def build_scratch(
    scratch: Scratch,
    texts: Callable[[], Iterable[str]],
    symbols: Sequence[str],
    seed: int,
    reading: int = READING_VERSION,
) -> ModelSpec:
    tokenizer = build_tokenizer(scratch, texts, symbols, reading)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = ARCHITECTURES[scratch.architecture].new_model(scratch, tokenizer)
    if model.can_generate():
        unwritten = [tokenizer.pad_token_id, tokenizer.unk_token_id, tokenizer.bos_token_id]
        model.generation_config.suppress_tokens = unwritten
    folder = tempfile.TemporaryDirectory(prefix="hfrecipes-", ignore_cleanup_errors=True)
    compat.save_on_this_rank(model, folder.name)  # Under a launcher, each process needs a copy of its own.
    tokenizer.save_pretrained(folder.name)
    name = f"a new {scratch.architecture} of {model.num_parameters() / 1e6:.1f}M random weights"
    return dataclasses.replace(open_model(Pretrained(folder.name)), name=name, scratch_folder=folder)
