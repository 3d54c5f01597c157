"""Token bytes and keyword spellings agree with the tokenizer's own decoding."""

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hfrecipes.generate.constraint import token_bytes, vocabulary_of
from hfrecipes.generate.keywords.processor import refusal
from hfrecipes.generate.keywords.tracker import spellings
from tests.generate.tiny_tokenizers import TEXT, bpe, characters, sentencepiece


def wordpiece():
    tokens = ["[UNK]", "the", "cat", "##s", "apple", "1", ",", "000", ".", "春", "风", "##风"]
    tokenizer = Tokenizer(models.WordPiece({token: index for index, token in enumerate(tokens)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="[UNK]")


def written(tokenizer, text):
    return b"".join(token_bytes(tokenizer)[token] for token in tokenizer.encode(text)).decode()


@pytest.mark.parametrize(("build", "lead"), [(bpe, ""), (sentencepiece, " "), (characters, "")])
def test_the_bytes_of_the_tokens_are_the_text(build, lead):
    tokenizer = build()
    assert written(tokenizer, TEXT) == lead + TEXT
    assert [token for token, piece in enumerate(token_bytes(tokenizer)) if piece is None] == [0, 1, 2]


def test_word_pieces_join_and_words_get_a_space():
    assert written(wordpiece(), "the cats.") == " the cats."


def test_the_table_is_kept_until_tokens_are_added():
    tokenizer = bpe()
    assert token_bytes(tokenizer) is token_bytes(tokenizer)
    tokenizer.add_tokens(["鲸 鱼"])
    tokenizer.add_special_tokens({"sep_token": "<sep>"})
    assert token_bytes(tokenizer)[-2:] == ["鲸 鱼".encode(), None]


def test_tokenizers_that_write_alike_share_a_vocabulary():
    assert vocabulary_of(bpe()) == vocabulary_of(bpe()) != vocabulary_of(characters())


def test_a_keyword_that_the_tokenizer_would_split_is_spelled_another_way():
    tokenizer = wordpiece()
    assert [tokenizer.decode(list(way.tokens)) for way in spellings(vocabulary_of(tokenizer), "春风")] == ["春风"]


@pytest.mark.parametrize("keyword", ["Apple", "1,000", "dog"])
def test_a_keyword_that_decoding_would_change_is_refused(keyword):
    assert keyword in refusal(wordpiece(), ["cat", keyword], 20)


def test_the_text_of_a_special_token_is_spelled_out():
    tokenizer = bpe()
    texts = {
        tokenizer.decode(list(way.tokens), skip_special_tokens=True)
        for way in spellings(vocabulary_of(tokenizer), "<eos>")
    }
    assert " <eos>" in texts
