"""What the keyword guarantee costs, as ratios to the time of free decoding in the same run.

The processor is timed for the same beams and the same number of tokens as free decoding, and the default search
against 4 free beams that stop when they like. Building the processor is timed; reading the vocabulary, which happens
once for a tokenizer, is printed apart.
"""

import argparse
import itertools
import json
import random
import string
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    BatchEncoding,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
    logging,
)

from hfrecipes.api.generating import open_generator
from hfrecipes.api.request import resolve
from hfrecipes.generate.keywords.processor import KeywordProcessor, refusal
from hfrecipes.generate.options import GenerationOptions

Keywords = Sequence[Sequence[str]]
LARGE_VOCABULARY = 150_000


def read_keywords(path: Path, count: int) -> Keywords:
    rows = (json.loads(line) for line in path.read_text(encoding="utf-8").splitlines() if line.strip())
    distinct = list(dict.fromkeys(tuple(row["keywords"]) for row in rows))
    return random.Random(0).choices(distinct, k=count)


def load(name: str) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    has_encoder = AutoConfig.from_pretrained(name).is_encoder_decoder
    model = (AutoModelForSeq2SeqLM if has_encoder else AutoModelForCausalLM).from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right" if has_encoder else "left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return model, tokenizer


def large_vocabulary() -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Random weights and byte-level BPE. The body is smaller than any released model's, which favours free decoding."""
    tokens = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    strings = (map("".join, itertools.product(string.ascii_lowercase, repeat=size)) for size in range(1, 5))
    pieces = (lead + text for text in itertools.chain(*strings) for lead in ("Ġ", "") if len(lead + text) > 1)
    merged = list(itertools.islice(pieces, LARGE_VOCABULARY - len(tokens)))
    vocabulary = {token: index for index, token in enumerate(tokens + merged)}
    backend = Tokenizer(models.BPE(vocabulary, [(piece[:-1], piece[-1]) for piece in merged]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", pad_token="<eos>", padding_side="left"
    )
    shape = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 6}
    config = LlamaConfig(vocab_size=len(vocabulary), tie_word_embeddings=True, eos_token_id=0, pad_token_id=0, **shape)
    return LlamaForCausalLM(config).eval(), tokenizer


def encode(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, keywords: Keywords) -> BatchEncoding:
    prompts = ["Write a sentence with: " + ", ".join(row) for row in keywords]
    return tokenizer(prompts, padding=True, return_tensors="pt", return_token_type_ids=False).to(model.device)


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def compare(name: str, free: Callable[[], object], constrained: Callable[[], object], target: float) -> None:
    plain, ours = seconds(free), seconds(constrained)
    print(f"{name:<58} {plain:7.2f} s {ours:7.2f} s {ours / plain:6.2f} {target:7.1f}", flush=True)


def time_processor(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, keywords: Keywords, beams: int, tokens: int
) -> None:
    inputs = encode(model, tokenizer, keywords)
    settings = {"num_beams": beams, "do_sample": False, "min_new_tokens": tokens, "max_new_tokens": tokens}
    compare(
        f"processor, batch {len(keywords)}, {beams} beam(s), vocabulary {len(tokenizer):,}",
        lambda: model.generate(**inputs, **settings),
        lambda: model.generate(**inputs, **settings, logits_processor=[KeywordProcessor(tokenizer, keywords, tokens)]),
        target=1.5,
    )


def time_search(name: str, keywords: Keywords, tokens: int) -> None:
    """All of what `hfrecipes generate` does with a loaded model, with and without `--free`."""
    generator = open_generator(resolve("keywords2text", {}, name))

    def write(rows: Keywords, batch: int, free: bool) -> list:
        options = GenerationOptions(max_new_tokens=tokens, batch_size=batch, free=free)
        return list(generator.batches(generator.requests([{"keywords": list(row)} for row in rows], options), options))

    write([["dog", "xylophone", "quark", "zeal"]], 1, False)
    for rows, batch in ((keywords[:12], 1), (keywords, 32)):
        free, constrained = (partial(write, rows, batch, each) for each in (True, False))
        compare(f"search against 4 free beams, {len(rows)} rows, batch {batch}", free, constrained, target=3.0)


def warm_up(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    model.generate(**encode(model, tokenizer, [["dog"]]), max_new_tokens=2)
    taken = seconds(lambda: KeywordProcessor(tokenizer, [["dog"]], 8))
    print(f"(reading {len(tokenizer):,} tokens, once: {taken:.2f} s)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a model tuned for keywords2text")
    parser.add_argument("--data", type=Path, required=True, help="JSON Lines with a list of `keywords` in each row")
    parser.add_argument("--max-new-tokens", type=int, default=32)
    args = parser.parse_args()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.manual_seed(0)
    keywords = read_keywords(args.data, 64)

    print(f"{'':<58} {'free':>9} {'keywords':>9} {'ratio':>6} {'at most':>7}")
    model, tokenizer = load(args.model)
    warm_up(model, tokenizer)
    for batch, beams in [(1, 1), (32, 1), (16, 4)]:
        time_processor(model, tokenizer, keywords[:batch], beams, args.max_new_tokens)
    time_search(args.model, keywords, args.max_new_tokens)
    model, tokenizer = large_vocabulary()
    warm_up(model, tokenizer)
    for beams, tokens in [(1, 24), (4, 12)]:
        fitting = [row for row in keywords if refusal(tokenizer, row, tokens) is None]
        time_processor(model, tokenizer, random.Random(0).choices(fitting, k=64), beams, tokens)


if __name__ == "__main__":
    main()
