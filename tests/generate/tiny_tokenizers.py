"""Small tokenizers of the three common kinds, built in memory. Each call returns a new one, with the same tokens."""

import re
import string
from collections import Counter

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

TEXT = """The dog runs across the field and catches a ball, and the cat sits in the sun.
A boy threw the ball; his dogs caught it. The catalog lists a stainless steel bottle of 1,000 ml.
Apple sells a phone, and we eat apples by the sea. Bye bye, said the bird in the tree!
The light of day will fade into the night, and stars are bright above the quiet way.
I love the rain that falls upon the hill, when all the world is sleeping, cold and still.
Who knows how long the river has to flow? It's time to go: the wind begins to blow.
春风吹过西湖，明月照在山上。我们看花，人欢笑！
"""
SPECIAL = ["<pad>", "<eos>", "<unk>"]


def _wrap(tokenizer: Tokenizer) -> PreTrainedTokenizerFast:
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>", padding_side="left"
    )


def bpe() -> PreTrainedTokenizerFast:
    """Byte-level BPE, as in GPT-2: some tokens hold part of a character."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=480, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    return _wrap(tokenizer)


def sentencepiece() -> PreTrainedTokenizerFast:
    """Unigram pieces with ▁ for a space. As in Llama, newlines and most Chinese fall back to byte tokens."""
    words = Counter("▁" + word for word in re.findall("[A-Za-z]+", TEXT))
    pieces = [*words, "ing", "ed", "es", "er", "▁", *string.ascii_letters, *string.digits, *".,;:!?'-春风，。"]
    vocabulary = [(token, 0.0) for token in SPECIAL] + [(f"<0x{byte:02X}>", -20.0) for byte in range(256)]
    vocabulary += [(piece, -5.0) for piece in pieces]
    tokenizer = Tokenizer(models.Unigram(vocabulary, unk_id=SPECIAL.index("<unk>"), byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return _wrap(tokenizer)


def characters() -> PreTrainedTokenizerFast:
    """One token for each character; any character outside the vocabulary is unknown."""
    tokens = SPECIAL + sorted(set(TEXT + string.ascii_letters + string.digits + "-+"))
    tokenizer = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    tokenizer.decoder = decoders.Fuse()
    return _wrap(tokenizer)
